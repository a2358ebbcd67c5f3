//! A queue and a thread for each consumer of stories, so that a slow one delays nothing else.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};
use std::{io, iter, thread};

use anyhow::Result;

/// How many records wait for a consumer before newer ones are dropped.
pub const BACKLOG: usize = 1024;
/// A batch waits so long for further records.
const LINGER: Duration = Duration::from_millis(200);

pub struct Outlet<T = String> {
    name: &'static str,
    queue: SyncSender<Item<T>>,
    dropped: Arc<AtomicU64>,
}

enum Item<T> {
    Record(T),
    /// Dropped once everything before it is written.
    Flush(mpsc::Sender<()>),
}

impl Outlet {
    /// `write` may block for as long as it likes. Its thread ends after the outlet does.
    pub fn spawn(
        name: &'static str,
        mut write: impl FnMut(&str) -> io::Result<()> + Send + 'static,
    ) -> Result<Self> {
        Self::in_batches(
            name,
            [BACKLOG, 1],
            move |one: Vec<String>| Ok(write(&one[0]).map(|()| 0)?),
        )
    }
}

impl<T: Send + 'static> Outlet<T> {
    /// `write` returns how many of its records the consumer has rejected.
    pub fn in_batches(
        name: &'static str,
        [backlog, batch]: [usize; 2],
        mut write: impl FnMut(Vec<T>) -> Result<u64> + Send + 'static,
    ) -> Result<Self> {
        let (queue, items) = mpsc::sync_channel(backlog);
        let dropped = Arc::new(AtomicU64::new(0));
        let failures = Arc::clone(&dropped);
        thread::Builder::new().name(name.to_owned()).spawn(move || {
            let mut failing = false;
            while let Ok(first) = items.recv() {
                let (mut records, mut waiter, deadline) =
                    (Vec::new(), None, Instant::now() + LINGER);
                let further = iter::from_fn(|| {
                    items.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
                });
                for item in iter::once(first).chain(further).take(batch) {
                    match item {
                        Item::Record(record) => records.push(record),
                        Item::Flush(own) => {
                            waiter = Some(own);
                            break;
                        }
                    }
                }
                if let count @ 1.. = records.len() as u64 {
                    let outcome = write(records);
                    if let (Err(error), false) = (&outcome, failing) {
                        tracing::warn!("cannot export to {name}: {error:#}");
                    }
                    failing = outcome.is_err();
                    failures.fetch_add(outcome.unwrap_or(count).min(count), Ordering::Relaxed);
                }
                drop(waiter);
            }
        })?;
        Ok(Self { name, queue, dropped })
    }

    pub fn offer(&self, record: T) {
        if self.queue.try_send(Item::Record(record)).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Waits for the backlog to be written, for a second at most.
    pub fn flush(&self) {
        let (waiter, written) = mpsc::channel();
        let _ = self.queue.try_send(Item::Flush(waiter));
        let _ = written.recv_timeout(Duration::from_secs(1));
    }

    /// Its name, and how many records it could not hand on.
    pub fn dropped(&self) -> (&'static str, u64) {
        (self.name, self.dropped.load(Ordering::Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stalled_consumer_loses_only_what_exceeds_the_backlog_and_the_loss_is_counted() {
        let (taken, consumer) = mpsc::sync_channel(0);
        let write = move |record: &str| taken.send(record.to_owned()).map_err(io::Error::other);
        let outlet = Outlet::spawn("test", write).unwrap();
        (0..2 * BACKLOG).for_each(|number| outlet.offer(number.to_string()));
        let dropped = outlet.dropped().1 as usize;
        drop(outlet);

        let received: Vec<_> = consumer.iter().collect();
        assert_eq!(received.len() + dropped, 2 * BACKLOG);
        assert!((BACKLOG - 1..=BACKLOG).contains(&dropped), "{dropped}");
        assert_eq!(received[BACKLOG - 1], (BACKLOG - 1).to_string());
    }
}
