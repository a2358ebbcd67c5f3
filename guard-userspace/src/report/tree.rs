//! Effects, arranged by the processes that had them.

use std::collections::HashMap;

use guard_engine::story::{Detail, EffectEntry, Entry};

pub struct ProcessNode<'a> {
    /// How many of its ancestors are in the tree.
    pub depth: usize,
    pub pid: u32,
    /// The last program that the process was seen to run.
    pub program: Option<&'a str>,
    pub effects: Vec<&'a EffectEntry>,
}

pub fn effect(entry: &Entry) -> Option<&EffectEntry> {
    if let Detail::Effect(effect) = &entry.detail { Some(effect) } else { None }
}

/// Splits a timeline into results, calls, and runs of one call's effects.
pub fn steps(entries: &[Entry]) -> impl Iterator<Item = &[Entry]> {
    entries.chunk_by(|one, next| effect(one).and(effect(next)).is_some() && one.call == next.call)
}

/// Each process after its parent, and siblings in the order of their first effects.
pub fn processes<'a>(effects: impl IntoIterator<Item = &'a EffectEntry>) -> Vec<ProcessNode<'a>> {
    let mut branches: Vec<Option<ProcessNode>> = Vec::new();
    let mut parents = Vec::new();
    let mut index_of = HashMap::new();
    for effect in effects {
        let pid = effect.process.pid;
        let index = *index_of.entry(pid).or_insert_with(|| {
            parents.push(effect.process.parent);
            branches.push(Some(ProcessNode { depth: 0, pid, program: None, effects: Vec::new() }));
            branches.len() - 1
        });
        if let Some(branch) = &mut branches[index] {
            branch.program = effect.process.program.as_deref().or(branch.program);
            branch.effects.push(effect);
        }
    }

    let mut children = vec![Vec::new(); branches.len()];
    let mut roots = Vec::new();
    for (index, parent) in parents.iter().enumerate() {
        index_of.get(parent).map_or(&mut roots, |&parent| &mut children[parent]).push(index);
    }
    // Reused pids can form a loop that no root leads to, so every process is tried as a root last.
    let starts = roots.into_iter().chain(0..branches.len());
    let mut pending: Vec<_> = starts.rev().map(|index| (index, 0)).collect();
    let mut tree = Vec::new();
    while let Some((index, depth)) = pending.pop() {
        if let Some(branch) = branches[index].take() {
            tree.push(ProcessNode { depth, ..branch });
            pending.extend(children[index].iter().rev().map(|&child| (child, depth + 1)));
        }
    }
    tree
}

#[cfg(test)]
mod tests {
    use super::*;
    use guard_engine::effects::{Operation, Process};
    use guard_engine::story::Attribution;

    fn shape(family: &[(u32, u32)]) -> Vec<(u32, usize, usize)> {
        let effect = |&(pid, parent)| EffectEntry {
            operation: Operation::Read,
            target: String::new(),
            attribution: Attribution::Exact,
            candidates: Vec::new(),
            blocked: false,
            rule: None,
            process: Process { pid, parent, ..Process::default() },
        };
        let effects: Vec<_> = family.iter().map(effect).collect();
        processes(&effects).iter().map(|it| (it.pid, it.depth, it.effects.len())).collect()
    }

    #[test]
    fn a_child_follows_its_parent_whichever_acted_first() {
        let tree = shape(&[(4, 3), (2, 1), (5, 2), (3, 2), (2, 1)]);
        assert_eq!(tree, [(2, 0, 2), (5, 1, 1), (3, 1, 1), (4, 2, 1)]);
    }

    #[test]
    fn a_loop_of_reused_pids_loses_no_process() {
        assert_eq!(shape(&[(2, 3), (3, 2), (4, 4)]), [(2, 0, 1), (3, 1, 1), (4, 0, 1)]);
    }
}
