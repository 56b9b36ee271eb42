//! Divides a graph between qfuse and the runtime. The importer says which nodes it supports.
//!
//! A supported node's *stage* is the number of times that a path to it has left the supported nodes. No path leaves a stage
//! and comes back to it, so each stage can run as one partition.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::graph::Graph;
use crate::onnx::probe::{self, Role};
use crate::onnx::{Input, label, proto};

pub(super) struct Partitioning {
    /// The positions of each partition's nodes.
    pub partitions: Vec<Vec<usize>>,
    /// Why each other node is left to the runtime, by its position.
    pub declined: BTreeMap<usize, String>,
}

pub(super) fn partition(graph: &Graph) -> Partitioning {
    let mut partitioner = Partitioner::new(graph);
    while partitioner.decline_where(Partitioner::separated_from_unit) {}
    loop {
        partitioner.assign_stages();
        if !partitioner.decline_where(Partitioner::unusable_port) {
            break;
        }
    }
    partitioner.decline_unquantized_components();
    partitioner.finish()
}

struct Partitioner<'a> {
    graph: &'a Graph,
    roles: Vec<Role>,
    writers: HashMap<&'a str, usize>,
    readers: HashMap<&'a str, Vec<usize>>,
    declined: BTreeMap<usize, String>,
    /// For a declined node, the first stage that can read its results.
    stages: Vec<usize>,
}

impl<'a> Partitioner<'a> {
    fn new(graph: &'a Graph) -> Self {
        let (all, outputs) =
            (Vec::from_iter(0..graph.nodes.len()), Vec::from_iter(graph.outputs.iter().cloned()));
        let verdicts = probe::probe(graph.extract(&all, &[], &outputs), &graph.opsets, &graph.declared);
        let refusals = verdicts
            .iter()
            .enumerate()
            .filter_map(|(at, verdict)| Some((at, verdict.as_ref().err()?.to_string())));
        let (mut writers, mut readers) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for (at, node) in graph.nodes.iter().enumerate() {
            writers.extend(named(&node.output).map(|name| (name, at)));
            named(&node.input).for_each(|name| readers.entry(name).or_default().push(at));
        }
        let role = |(verdict, node): (&Result<Role, _>, &proto::Node)| match node.op_type.as_str() {
            "DequantizeLinear" => Role::Dequantize,
            _ => *verdict.as_ref().unwrap_or(&Role::Other),
        };
        Self {
            graph,
            roles: verdicts.iter().zip(&graph.nodes).map(role).collect(),
            writers,
            readers,
            declined: refusals.chain(graph.withheld.clone()).collect(),
            stages: vec![0; all.len()],
        }
    }

    fn is_claimed(&self, node: usize) -> bool {
        !self.declined.contains_key(&node)
    }

    fn sources(&self, node: usize) -> impl Iterator<Item = usize> + Clone {
        named(&self.graph.nodes[node].input).filter_map(|name| self.writers.get(name).copied())
    }

    fn readers(&self, node: usize) -> impl Iterator<Item = usize> + Clone {
        named(&self.graph.nodes[node].output).filter_map(|name| self.readers.get(name)).flatten().copied()
    }

    fn are_together(&self, a: usize, b: usize) -> bool {
        self.is_claimed(a) && self.is_claimed(b) && self.stages[a] == self.stages[b]
    }

    /// Declines each node that `objection` gives a reason against, and says whether there was one.
    fn decline_where(&mut self, objection: fn(&Self, usize) -> Option<String>) -> bool {
        let before = self.declined.len();
        for node in 0..self.roles.len() {
            if let Some(reason) = self.is_claimed(node).then(|| objection(self, node)).flatten() {
                self.declined.insert(node, reason);
            }
        }
        self.declined.len() > before
    }

    /// Whether it is a quantize, or an activation that the runtime would fold into one.
    fn quantizes(&self, node: usize) -> bool {
        let is_quantize = |node: usize| self.graph.nodes[node].op_type == "QuantizeLinear";
        let is_clamp = matches!(self.graph.nodes[node].op_type.as_str(), "Relu" | "Clip");
        is_quantize(node) || is_clamp && self.readers(node).any(is_quantize)
    }

    /// A node, its dequantizes and its quantize make one integer operation, whichever side runs it.
    fn separated_from_unit(&self, node: usize) -> Option<String> {
        let is_declined = |&other: &usize| !self.is_claimed(other);
        let is_dequantize = |other: usize| self.roles[other] == Role::Dequantize;
        let (sources, readers) = (self.sources(node), self.readers(node));
        let partner = match self.roles[node] {
            Role::Dequantize if readers.clone().all(|reader| is_declined(&reader)) => readers.min(),
            Role::Product { .. } => {
                let unit =
                    sources.filter(|&at| is_dequantize(at)).chain(readers.filter(|&at| self.quantizes(at)));
                unit.filter(is_declined).min()
            }
            _ if self.quantizes(node) => {
                let is_in_unit = |&at: &usize| self.quantizes(at) || self.sources(at).any(is_dequantize);
                let source = self.writers.get(self.graph.nodes[node].input[0].as_str()).copied();
                source.filter(is_declined).filter(is_in_unit)
            }
            _ => None,
        };
        Some(format!("it belongs with {}", label(&self.graph.nodes[partner?])))
    }

    /// Puts each node into the earliest stage, but a dequantize or a constant into that of its readers.
    fn assign_stages(&mut self) {
        let mut is_constant = Vec::new();
        for node in 0..self.roles.len() {
            let after = |source: usize| {
                self.stages[source] + usize::from(self.is_claimed(source) && !self.is_claimed(node))
            };
            self.stages[node] = self.sources(node).map(after).max().unwrap_or(0);
            is_constant.push(named(&self.graph.nodes[node].input).all(|name| {
                self.graph.constants.contains_key(name)
                    || self.writers.get(name).is_some_and(|&at| is_constant[at])
            }));
        }
        for node in (0..self.roles.len()).rev() {
            if self.is_claimed(node) && (is_constant[node] || self.roles[node] == Role::Dequantize) {
                let before = |reader: usize| self.stages[reader] - usize::from(!self.is_claimed(reader));
                self.stages[node] = self.readers(node).map(before).min().unwrap_or(self.stages[node]);
            }
        }
    }

    /// The values that a node would take from outside its partition, and those that it would give to the outside.
    fn ports(&self, node: usize) -> [Vec<&'a str>; 2] {
        let Graph { nodes, constants, outputs, .. } = self.graph;
        let is_outside = |&other: &usize| !self.are_together(node, other);
        let enters =
            |name: &&str| !constants.contains_key(*name) && self.writers.get(name).is_none_or(is_outside);
        let leaves = |name: &&str| {
            outputs.contains(*name) || self.readers.get(name).is_some_and(|all| all.iter().any(is_outside))
        };
        [
            named(&nodes[node].input).filter(enters).collect(),
            named(&nodes[node].output).filter(leaves).collect(),
        ]
    }

    fn unusable_port(&self, node: usize) -> Option<String> {
        self.ports(node).concat().into_iter().find_map(|name| {
            let error = Input::declared(&self.graph.declared[name]).err()?;
            Some(format!("{name:?} cannot enter or leave a partition: {error}"))
        })
    }

    /// Keeps the nodes that are connected, within their stage, to a product with quantized weights.
    fn decline_unquantized_components(&mut self) {
        let gains = |&node: &usize| self.roles[node] == Role::Product { has_quantized_weights: true };
        let (mut kept, mut pending) = (HashSet::new(), Vec::from_iter((0..self.roles.len()).filter(gains)));
        while let Some(node) = pending.pop() {
            if kept.insert(node) {
                pending.extend(
                    self.sources(node).chain(self.readers(node)).filter(|&at| self.are_together(node, at)),
                );
            }
        }
        for node in (0..self.roles.len()).filter(|node| !kept.contains(node)) {
            self.declined
                .entry(node)
                .or_insert_with(|| "its partition would have no quantized product".into());
        }
    }

    /// Opens each partition as a model, so that one which the importer refuses as a whole is declined too.
    fn finish(mut self) -> Partitioning {
        let mut stages = BTreeMap::<usize, Vec<usize>>::new();
        for node in (0..self.roles.len()).filter(|&node| self.is_claimed(node)) {
            stages.entry(self.stages[node]).or_default().push(node);
        }
        let mut partitions = Vec::new();
        for nodes in stages.into_values() {
            let [inputs, outputs] = [0, 1].map(|side| {
                let names = nodes.iter().flat_map(|&node| std::mem::take(&mut self.ports(node)[side]));
                Vec::from_iter(HashSet::<String>::from_iter(names.map(String::from)))
            });
            match self.graph.model(&nodes, &inputs, &outputs) {
                Ok(_) => partitions.push(nodes),
                Err(error) => self.declined.extend(nodes.into_iter().map(|node| (node, error.to_string()))),
            }
        }
        Partitioning { partitions, declined: self.declined }
    }
}

fn named(names: &[String]) -> impl Iterator<Item = &str> + Clone {
    names.iter().map(String::as_str).filter(|name| !name.is_empty())
}
