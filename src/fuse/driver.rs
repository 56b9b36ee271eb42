//! Applies rules to a graph until none matches. Rules only return patches; this is what applies them.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use super::{Declined, Fused, Miss, Origin, Rule, pattern};
use crate::error::{Result, ensure};
use crate::graph::{Draft, Graph, NodeRef, Patch, Provenance, Value};
use crate::tensor::{DType, Tensor};

/// Catches a rule that loops. The built-in rules stay far below it, since a chain has at most 128 steps.
const MAX_REWRITES_OF_A_NODE: usize = 1000;

pub(super) struct Driver {
    draft: Draft,
    verifies_each_rewrite: bool,
    duplicates: HashMap<Value, Value>,
    cached: Vec<Arc<Tensor>>,
    declined: Vec<Declined>,
    attempts: usize,
}

impl Driver {
    pub fn new(original: &Graph, verifies_each_rewrite: bool) -> Self {
        let (duplicates, cached, declined, attempts) = Default::default();
        Self { draft: Draft::new(original), verifies_each_rewrite, duplicates, cached, declined, attempts }
    }

    /// Rewrites until no rule returns a patch. A node is revisited only when it or a neighbour changes.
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
                match (rule.rewrite)(&path).and_then(|patch| self_contained(&self.draft, patch)) {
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
        self.duplicates.extend(patch.duplicates.iter().copied());
        self.cached.extend(patch.cached.iter().cloned());
        let changed = patch.apply(&mut self.draft)?;
        if self.verifies_each_rewrite {
            self.draft.to_graph()?;
        }
        Ok(changed)
    }

    /// Follows the provenance of added nodes back to a value of the original graph.
    fn origin(&self, mut value: Value) -> Origin {
        let (mut quant, mut views) = (None, Vec::new());
        while let Some(provenance) = self.draft.provenance(value) {
            match provenance {
                Provenance::Quantized(older, own) => (value, quant) = (*older, quant.or(Some(*own))),
                Provenance::BehindView(older, view) | Provenance::ViewOf(older, view) => {
                    views.push(view.clone());
                    value = *older;
                }
                Provenance::Concatenated(parts, _) => value = parts[0],
            }
        }
        Origin { value, quant, views }
    }

    pub fn finish(mut self, original: Graph) -> Result<Fused> {
        let (graph, values) = self.draft.to_graph()?;
        let renamed: HashMap<_, _> =
            values.iter().zip(graph.nodes()).map(|(old, (new, _))| (*old, new)).collect();
        let concatenation = |value: &Value| match self.draft.provenance(*value)? {
            Provenance::Concatenated(parts, weights) => {
                Some((renamed[value], (parts.iter().map(|part| renamed[part]).collect(), weights.clone())))
            }
            _ => None,
        };
        let mut seen = HashSet::new();
        self.declined.retain(|each| seen.insert((each.node.clone(), each.reason.clone())));
        Ok(Fused {
            origins: values.iter().map(|&value| self.origin(value)).collect(),
            concatenations: values.iter().filter_map(concatenation).collect(),
            graph,
            original,
            declined: self.declined,
            duplicates: self.duplicates,
            _cached: self.cached,
            float: DType::F32,
            attempts: self.attempts,
        })
    }
}

/// Declines a patch that absorbs a value which is needed outside of it.
fn self_contained(draft: &Draft, patch: Patch) -> Result<Patch, Miss> {
    let targets = || patch.targets().filter_map(|value| draft.get(value));
    let is_inside = |value| patch.targets().any(|target| target == value) || patch.absorbed.contains(&value);
    for node in patch.absorbed.iter().filter_map(|&value| draft.get(value)) {
        let need = match node.readers().find(|reader| !is_inside(reader.value())) {
            _ if node.is_output() => "an output of the model".into(),
            Some(reader) if targets().any(|target| target.name() == reader.name()) => {
                "read by another step of the same node".into()
            }
            Some(reader) => format!("read by {:?}", reader.name()),
            None => continue,
        };
        return Err(Miss::Declined(format!("not fused into {:?}, whose result is also {need}", node.name())));
    }
    Ok(patch)
}
