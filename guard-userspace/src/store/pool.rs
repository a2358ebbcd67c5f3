//! Threads that start when all others are busy, so that a short job does not wait behind a long one.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

type PoolJob<T> = Box<dyn FnOnce(&mut T) + Send>;

/// Each thread keeps a `T` between its jobs.
pub struct ThreadPool<T> {
    name: &'static str,
    most_threads: usize,
    queue: Mutex<PoolQueue<T>>,
    arrival: Condvar,
}

struct PoolQueue<T> {
    jobs: VecDeque<PoolJob<T>>,
    threads: usize,
    idle: usize,
}

impl<T: Default + 'static> ThreadPool<T> {
    pub fn new(name: &'static str, most_threads: usize) -> Arc<Self> {
        let queue = Mutex::new(PoolQueue { jobs: VecDeque::new(), threads: 0, idle: 0 });
        Arc::new(Self { name, most_threads, queue, arrival: Condvar::new() })
    }

    fn queue(&self) -> MutexGuard<'_, PoolQueue<T>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Jobs start in their order. If no thread can be started, the job waits for one.
    pub fn run(self: &Arc<Self>, job: impl FnOnce(&mut T) + Send + 'static) {
        let mut queue = self.queue();
        queue.jobs.push_back(Box::new(job));
        if queue.jobs.len() > queue.idle && queue.threads < self.most_threads {
            let pool = Arc::clone(self);
            let started = thread::Builder::new().name(self.name.into()).spawn(move || pool.work());
            queue.threads += usize::from(started.is_ok());
        }
        drop(queue);
        self.arrival.notify_one();
    }

    fn work(&self) {
        let mut own = T::default();
        loop {
            let mut queue = self.queue();
            queue.idle += 1;
            let waited = self.arrival.wait_while(queue, |queue| queue.jobs.is_empty());
            let mut queue = waited.unwrap_or_else(PoisonError::into_inner);
            queue.idle -= 1;
            let job = queue.jobs.pop_front();
            drop(queue);
            job.into_iter().for_each(|job| job(&mut own));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_job_runs_while_an_earlier_one_is_stuck_and_threads_are_bounded() {
        let (pool, (done, order)) = (ThreadPool::<()>::new("test", 2), mpsc::channel());
        let (release, released) = mpsc::channel::<()>();
        let own = done.clone();
        pool.run(move |()| _ = released.recv().map(|()| own.send(0)));
        for number in 1..=3 {
            let own = done.clone();
            pool.run(move |()| _ = own.send(number));
        }
        let next = || order.recv_timeout(Duration::from_secs(60)).unwrap();
        assert_eq!([next(), next(), next()], [1, 2, 3]);
        release.send(()).unwrap();
        assert_eq!((next(), pool.queue().threads), (0, 2));
    }
}
