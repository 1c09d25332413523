//! A bounded queue, and the thread that empties it. Adding to it never waits.

use std::sync::Arc;
use std::sync::mpsc::{Sender, SyncSender, TrySendError, channel, sync_channel};
use std::time::{Duration, Instant};
use std::{io, thread};

use xfilter_model::Health;

enum Message<T> {
    Item(T),
    Flush(Sender<()>),
}

pub struct Queue<T> {
    queue: SyncSender<Message<T>>,
    pub health: Arc<Health>,
}

impl<T: Send + 'static> Queue<T> {
    /// `deliver` returns whether the item got there.
    pub fn spawn(
        name: &str,
        capacity: usize,
        mut deliver: impl FnMut(T, &Health) -> bool + Send + 'static,
    ) -> io::Result<Self> {
        let (queue, inbox) = sync_channel(capacity);
        let health = Arc::new(Health::default());
        let its_health = Arc::clone(&health);
        thread::Builder::new().name(name.into()).spawn(move || {
            for message in inbox {
                match message {
                    Message::Item(item) => its_health.lose((!deliver(item, &its_health)).into()),
                    Message::Flush(done) => drop(done.send(())),
                }
            }
        })?;
        Ok(Self { queue, health })
    }

    pub fn send(&self, item: T) {
        self.health.lose(self.queue.try_send(Message::Item(item)).is_err().into());
    }

    /// Returns whether all that was sent before has been dealt with by `deadline`.
    pub fn flush(&self, deadline: Instant) -> bool {
        let (done, flushed) = channel();
        while let Err(TrySendError::Full(_)) = self.queue.try_send(Message::Flush(done.clone())) {
            if Instant::now() >= deadline {
                return false;
            }
            thread::sleep(Duration::from_millis(10));
        }
        flushed.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_ok()
    }
}

#[test]
fn a_stuck_receiver_costs_counted_items_and_no_wait() {
    let ((free, stuck), (deliver, delivered)) = (channel::<()>(), channel());
    let queue = Queue::spawn("test", 3, move |item: u32, _| {
        deliver.send(item).is_ok() && stuck.recv().is_err()
    })
    .unwrap();
    queue.send(0);
    assert_eq!(delivered.recv(), Ok(0));
    (1..10).for_each(|item| queue.send(item));
    assert!(!queue.flush(Instant::now()));
    drop(free);
    assert!(queue.flush(Instant::now() + Duration::from_secs(60)));
    assert_eq!((delivered.try_iter().collect::<Vec<_>>(), queue.health.lost()), (vec![1, 2, 3], 6));
}
