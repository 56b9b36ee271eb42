//! The only code that applies patches.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use super::{Declined, Fused, Miss, Origin, Rule, pattern};
use crate::error::{Result, ensure};
use crate::graph::{Draft, Edit, Graph, Meaning, NodeRef, Patch, Value};

/// The built-in rules stay far below this, since most of them lengthen or shorten a chain.
const MAX_REWRITES_OF_A_NODE: usize = 1000;

pub(super) struct Driver<'a> {
    original: &'a Graph,
    draft: Draft,
    verifies_each_rewrite: bool,
    /// Nodes of the original keep their values, so only added ones are here.
    origins: HashMap<Value, Origin>,
    twins: HashMap<Value, Value>,
    declined: Vec<Declined>,
    attempts: usize,
}

impl<'a> Driver<'a> {
    pub fn new(original: &'a Graph, verifies_each_rewrite: bool) -> Self {
        let (origins, twins, declined) = Default::default();
        Self {
            original,
            draft: Draft::new(original),
            verifies_each_rewrite,
            origins,
            twins,
            declined,
            attempts: 0,
        }
    }

    /// Rewrites until no rule has a patch. A node is seen once, and again only when its surroundings change.
    pub fn run(&mut self, rules: &[Rule]) -> Result<()> {
        let mut queue: VecDeque<_> = self.draft.nodes().map(NodeRef::value).collect();
        let mut queued: HashSet<_> = queue.iter().copied().collect();
        let mut rewrites = HashMap::<_, usize>::new();
        let mut declined = BTreeMap::new();
        while let Some(value) = queue.pop_front() {
            queued.remove(&value);
            let mut reasons = Vec::new();
            if let Some((rule, patch)) = self.first_patch(rules, value, &mut reasons) {
                let count = rewrites.entry(value).or_default();
                *count += 1;
                ensure!(*count <= MAX_REWRITES_OF_A_NODE, "rule {:?} never stops rewriting", rule.name);
                let changed =
                    self.apply(patch).map_err(|error| error.context(format!("rule {:?}", rule.name)))?;
                for value in [value].into_iter().chain(changed).rev() {
                    if queued.insert(value) {
                        queue.push_front(value);
                    }
                }
            }
            declined.insert(value, reasons);
        }
        let standing = declined.into_iter().filter(|(value, _)| self.draft.get(*value).is_some());
        self.declined.extend(standing.flat_map(|(_, reasons)| reasons));
        Ok(())
    }

    fn first_patch<'r>(
        &mut self,
        rules: &'r [Rule],
        value: Value,
        reasons: &mut Vec<Declined>,
    ) -> Option<(&'r Rule, Patch)> {
        let node = self.draft.get(value)?;
        for rule in rules {
            self.attempts += 1;
            for path in pattern::paths(&rule.pattern, node) {
                match (rule.rewrite)(&path).and_then(|patch| contained(&self.draft, patch)) {
                    Ok(patch) => return Some((rule, patch)),
                    Err(Miss::Declined(reason)) if !rule.is_quiet => {
                        reasons.push(Declined { node: node.name().into(), rule: rule.name.clone(), reason });
                    }
                    Err(_) => {}
                }
            }
        }
        None
    }

    fn apply(&mut self, patch: Patch) -> Result<Vec<Value>> {
        if let Some((_, meaning)) = &patch.added {
            let origin = match meaning.clone() {
                Meaning::Quantized(value, quant) => Origin { quant: Some(quant), ..self.origin(value) },
                Meaning::BehindView(value, view) => {
                    let mut origin = self.origin(value);
                    origin.views.insert(0, view);
                    origin
                }
            };
            self.origins.insert(self.draft.next_value(), origin);
        }
        if let Edit::Merge(pairs) = &patch.edit {
            self.twins.extend(pairs.iter().copied());
        }
        let changed = self.draft.apply(patch)?;
        if self.verifies_each_rewrite {
            self.draft.to_graph()?;
        }
        Ok(changed)
    }

    fn origin(&self, value: Value) -> Origin {
        self.origins.get(&value).cloned().unwrap_or(Origin { value, quant: None, views: Vec::new() })
    }

    pub fn finish(mut self) -> Result<Fused> {
        let (graph, values) = self.draft.to_graph()?;
        let origins = values.into_iter().map(|value| self.origin(value)).collect();
        let mut seen = HashSet::new();
        self.declined.retain(|each| seen.insert((each.node.clone(), each.reason.clone())));
        Ok(Fused {
            graph,
            origins,
            original: self.original.clone(),
            declined: self.declined,
            twins: self.twins,
            parts: HashMap::new(),
            joined_weights: Vec::new(),
            is_mixed: false,
            narrowed_probabilities: HashMap::new(),
            attempts: self.attempts,
        })
    }
}

/// Declines a patch that absorbs a value which is needed outside of it.
fn contained(draft: &Draft, patch: Patch) -> Result<Patch, Miss> {
    for node in patch.absorbed.iter().filter_map(|&value| draft.get(value)) {
        let is_inside = |value| value == patch.target || patch.absorbed.contains(&value);
        let need = match node.readers().find(|reader| !is_inside(reader.value())) {
            _ if node.is_output() => "an output of the model".into(),
            Some(reader) if draft.get(patch.target).is_some_and(|target| target.name() == reader.name()) => {
                "read by another step of the same node".into()
            }
            Some(reader) => format!("read by {:?}", reader.name()),
            None => continue,
        };
        return Err(Miss::Declined(format!("not fused into {:?}, whose result is also {need}", node.name())));
    }
    Ok(patch)
}
