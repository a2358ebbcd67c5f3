//! How much work and memory one message may cost. Every parser, search and redaction draws on it.

use std::cell::Cell;

/// A step is about the cost of looking at one byte.
pub const STEPS_PER_BYTE: u64 = 256;
pub const BASE_STEPS: u64 = 1 << 20;
/// Besides the message itself, which can take five times its size once it is parsed.
pub const MEMORY_PER_BYTE: usize = 5;
pub const BASE_MEMORY: usize = 8 << 20;

/// Whoever gets this could not look at everything, and must say so rather than report that it found nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OverBudget;

pub struct Budget {
    most_steps: u64,
    steps: Cell<u64>,
    most_memory: usize,
    memory: Cell<usize>,
}

impl Budget {
    pub fn for_message(bytes: usize) -> Self {
        Self {
            most_steps: BASE_STEPS + STEPS_PER_BYTE * bytes as u64,
            steps: Cell::new(0),
            most_memory: BASE_MEMORY + MEMORY_PER_BYTE * bytes,
            memory: Cell::new(0),
        }
    }

    /// Adds the work, but no memory, for searching so many bytes that a session has read.
    pub fn and_searching(self, bytes: usize) -> Self {
        Self { most_steps: self.most_steps + STEPS_PER_BYTE * bytes as u64, ..self }
    }

    pub fn at_most(self, steps: u64) -> Self {
        Self { most_steps: self.most_steps.min(steps), ..self }
    }

    /// Once this has failed, it always does.
    pub fn spend(&self, steps: usize) -> Result<(), OverBudget> {
        self.steps.set(self.steps.get().saturating_add(steps as u64));
        if self.is_spent() { Err(OverBudget) } else { Ok(()) }
    }

    /// Takes memory, until it is given back with [`release`](Self::release). A refusal takes none.
    pub fn hold(&self, bytes: usize) -> Result<(), OverBudget> {
        if bytes > self.free_memory() {
            return Err(OverBudget);
        }
        self.memory.set(self.memory.get() + bytes);
        Ok(())
    }

    pub fn release(&self, bytes: usize) {
        self.memory.set(self.memory.get().saturating_sub(bytes));
    }

    /// Gives back all the memory that `work` takes.
    pub fn lend<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = self.memory.get();
        let outcome = work();
        self.memory.set(before);
        outcome
    }

    pub fn free_memory(&self) -> usize {
        self.most_memory - self.memory.get()
    }

    pub fn steps(&self) -> u64 {
        self.steps.get()
    }

    pub fn is_spent(&self) -> bool {
        self.steps.get() > self.most_steps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_is_spent_stays_spent_and_memory_comes_back() {
        let budget = Budget::for_message(0).at_most(10);
        assert_eq!([10, 1, 0].map(|steps| budget.spend(steps).is_ok()), [true, false, false]);
        budget.lend(|| {
            assert_eq!([BASE_MEMORY, 1].map(|bytes| budget.hold(bytes).is_ok()), [true, false]);
        });
        assert_eq!(budget.free_memory(), BASE_MEMORY);
    }
}
