//! A queue and a thread for each consumer of stories, so that a slow one delays nothing else.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::Result;

/// How many records wait for a consumer before newer ones are dropped.
const BACKLOG: usize = 1024;

pub struct Outlet {
    pub name: &'static str,
    queue: SyncSender<Item>,
    dropped: Arc<AtomicU64>,
}

enum Item {
    Record(String),
    /// Dropped once everything before it is written.
    Flush(mpsc::Sender<()>),
}

impl Outlet {
    /// `write` may block for as long as it likes. Its thread ends after the outlet does.
    pub fn spawn(
        name: &'static str,
        mut write: impl FnMut(&str) -> io::Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (queue, items) = mpsc::sync_channel(BACKLOG);
        let dropped = Arc::new(AtomicU64::new(0));
        let failures = Arc::clone(&dropped);
        thread::Builder::new().name(name.to_owned()).spawn(move || {
            let mut failing = false;
            for item in items {
                let outcome = match item {
                    Item::Record(record) => write(&record),
                    Item::Flush(_waiter) => continue,
                };
                if let Err(error) = &outcome {
                    failures.fetch_add(1, Ordering::Relaxed);
                    if !failing {
                        tracing::warn!("cannot export stories to {name}: {error}");
                    }
                }
                failing = outcome.is_err();
            }
        })?;
        Ok(Self { name, queue, dropped })
    }

    pub fn offer(&self, record: String) {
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

    pub fn dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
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
        let dropped = outlet.dropped() as usize;
        drop(outlet);

        let received: Vec<_> = consumer.iter().collect();
        assert_eq!(received.len() + dropped, 2 * BACKLOG);
        assert!((BACKLOG - 1..=BACKLOG).contains(&dropped), "{dropped}");
        assert_eq!(received[BACKLOG - 1], (BACKLOG - 1).to_string());
    }
}
