//! Spreads jobs over the processor's cores, and keeps their order.

use std::sync::mpsc::sync_channel;
use std::thread;

use anyhow::{Result, anyhow};

/// One thread reads the jobs, and cannot keep more than this many busy.
const MOST_WORKERS: usize = 4;
/// So many jobs wait for each worker, which evens out their sizes and bounds their memory.
const WAITING: usize = 8;

/// `produce` hands out jobs. Each worker does some with a state of its own, and `consume` gets the outcomes in the jobs'
/// order. All that was handed out before an error is consumed, unless consuming is what failed.
pub fn in_order<Job: Send, State: Default, Outcome: Send>(
    produce: impl FnOnce(&mut dyn FnMut(Job) -> Result<()>) -> Result<()>,
    work: impl Fn(&mut State, Job) -> Outcome + Sync,
    mut consume: impl FnMut(Outcome) -> Result<()> + Send,
) -> Result<()> {
    let count = thread::available_parallelism().map_or(1, usize::from).min(MOST_WORKERS);
    thread::scope(|scope| {
        let start = |_| {
            let ((to_worker, jobs), (done, outcomes)) =
                (sync_channel(WAITING), sync_channel(WAITING));
            let work = &work;
            scope.spawn(move || {
                let mut state = State::default();
                jobs.into_iter().try_for_each(|job| done.send(work(&mut state, job)).ok())
            });
            (to_worker, outcomes)
        };
        let (workers, outcomes): (Vec<_>, Vec<_>) = (0..count).map(start).unzip();
        let consumer = scope.spawn(move || {
            outcomes.iter().cycle().map_while(|it| it.recv().ok()).try_for_each(&mut consume)
        });
        let mut turns = (0..count).cycle();
        let produced = produce(&mut |job| {
            workers[turns.next().unwrap_or(0)].send(job).map_err(|_| anyhow!("a worker has ended"))
        });
        drop(workers);
        consumer.join().map_err(|_| anyhow!("a thread failed"))?.and(produced)
    })
}

#[cfg(test)]
mod tests {
    use anyhow::{bail, ensure};

    use super::*;

    fn doubled(last: u32, most: u32) -> (Vec<u32>, String) {
        let mut seen = Vec::new();
        let produce = |hand: &mut dyn FnMut(u32) -> Result<()>| {
            (0..last).try_for_each(hand)?;
            bail!("no more")
        };
        let consume = |number| {
            ensure!(number <= most, "too much");
            seen.push(number);
            Ok(())
        };
        let outcome = in_order(produce, |_: &mut (), job| 2 * job, consume);
        (seen, outcome.unwrap_err().to_string())
    }

    #[test]
    fn outcomes_come_in_order_up_to_the_first_error() {
        let evens = |count: u32| Vec::from_iter((0..count).map(|it| 2 * it));
        assert_eq!(doubled(101, 1000), (evens(101), "no more".into()));
        assert_eq!(doubled(1000, 100), (evens(51), "too much".into()));
    }
}
