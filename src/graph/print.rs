//! Graphs as text and as Graphviz pictures. Names from a model are escaped in both.

use std::fmt::{self, Write};

use super::{Graph, Node, NodeKind, Value};
use crate::op::Op;

impl Node {
    /// What it does, in a few words: `conv + add + relu`, `quantize`, `reshape`.
    pub fn summary(&self) -> String {
        let problem = match &self.kind {
            NodeKind::Input => return "input".into(),
            NodeKind::Constant(_) => return "constant".into(),
            NodeKind::View(view) => return view.name().into(),
            NodeKind::Compute(problem) => problem,
        };
        let steps = problem.post_ops().iter().map(|post_op| post_op.name());
        let op = match problem.op() {
            Op::Pointwise { .. } if !problem.post_ops().is_empty() => None,
            Op::Pointwise { src } => Some(match (&src.quantization, &problem.dst().quantization) {
                (None, None) => "cast",
                (None, Some(_)) => "quantize",
                (Some(_), None) => "dequantize",
                (Some(_), Some(_)) => "requantize",
            }),
            op => Some(op.name()),
        };
        op.into_iter().chain(steps).collect::<Vec<_>>().join(" + ")
    }
}

impl Graph {
    /// The graph in Graphviz's language.
    pub fn to_dot(&self) -> String {
        format!("digraph {{\n{}}}\n", self.dot_statements("n"))
    }

    /// Nodes and edges whose identifiers start with `prefix`, so that several graphs can share a picture.
    pub(crate) fn dot_statements(&self, prefix: &str) -> String {
        let mut dot = String::from("  node [shape=box, style=rounded, fontname=\"sans-serif\"];\n");
        let mut line = |statement: fmt::Arguments<'_>| _ = writeln!(dot, "  {statement};");
        for (Value(to), node) in self.shown() {
            let is_product = node.problem().is_some_and(|problem| problem.op().product().is_some());
            let style = if is_product { ", style=\"rounded,filled\"" } else { "" };
            let (summary, name) = (node.summary(), dot_text(&node.name));
            line(format_args!("{prefix}{to} [label=\"{summary}\\n{name}\"{style}]"));
            for &from in &node.inputs {
                line(format_args!("{prefix}{} -> {prefix}{to} [label=\" {}\"]", from.0, self[from].desc));
            }
        }
        for (position, port) in self.outputs.iter().enumerate() {
            let (from, desc) = (port.value.0, self[port.value].desc);
            line(format_args!("{prefix}out{position} [label=\"output\\n{}\"]", dot_text(&port.name)));
            line(format_args!("{prefix}{from} -> {prefix}out{position} [label=\" {desc}\"]"));
        }
        dot
    }

    /// The nodes to print: all but the constants that no node or output refers to.
    fn shown(&self) -> impl Iterator<Item = (Value, &Node)> {
        let mut is_read = vec![false; self.nodes.len()];
        let read = self.nodes.iter().flat_map(|node| &node.inputs);
        read.chain(self.outputs.iter().map(|port| &port.value)).for_each(|value| is_read[value.0] = true);
        self.nodes().filter(move |(value, node)| is_read[value.0] || node.as_constant().is_none())
    }
}

/// Text for a quoted label, where a backslash starts an escape and an ampersand starts an entity.
fn dot_text(text: &str) -> String {
    let escape = |character: char| match character {
        '"' | '\\' => format!("\\{character}"),
        '&' => "&amp;".into(),
        _ if character.is_control() => format!("\\{}", character.escape_default()),
        _ => character.into(),
    };
    text.chars().map(escape).collect()
}

/// One line for each node: `%7: u8[1, 64, 56, 56] = conv + relu (%3) "layer1.conv"`.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (value, node) in self.shown() {
            let inputs: Vec<_> = node.inputs.iter().map(Value::to_string).collect();
            writeln!(
                f,
                "{value}: {} = {} ({}) {:?}",
                node.desc,
                node.summary(),
                inputs.join(", "),
                node.name
            )?;
        }
        self.outputs.iter().try_for_each(|port| writeln!(f, "output {:?} = {}", port.name, port.value))
    }
}
