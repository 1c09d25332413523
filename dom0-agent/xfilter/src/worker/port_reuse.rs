//! Guards against a UDP port that changed hands while a packet from it was on its way.
//!
//! Nothing in a socket says when it was made. The kernel picks ports at random, so those are not
//! reused soon, but one that programs ask for by number can be rebound the moment it is free.

use std::time::Duration;

use lru::LruCache;

/// A packet takes less than this from `send` to its lookup, unless the agent is behind.
const PROMPT: Duration = Duration::from_millis(10);
/// A port is contested if another socket sent from it this lately.
const LATELY: Duration = Duration::from_secs(1);
const MAX_REMEMBERED: usize = 2048;

pub struct PortReuse {
    /// No packet that is still to be judged was held before this.
    held_since: Option<Duration>,
    /// By inode: when the socket was first seen, and whether its port was contested then.
    sockets: LruCache<u64, (Duration, bool)>,
    last_used: LruCache<u16, Duration>,
}

impl Default for PortReuse {
    fn default() -> Self {
        Self { held_since: None, sockets: LruCache::unbounded(), last_used: LruCache::unbounded() }
    }
}

impl PortReuse {
    pub fn replace_held(&mut self, since: Option<Duration>) -> Option<Duration> {
        std::mem::replace(&mut self.held_since, since)
    }

    pub fn note_held(&mut self, since: Option<Duration>) {
        self.held_since = self.held_since.into_iter().chain(since).min();
    }

    pub fn note_drained(&mut self) {
        self.held_since = None;
    }

    /// Takes the result of a UDP lookup. Returns whether its socket may be younger than the packet.
    pub fn casts_doubt(&mut self, port: u16, rebindable: Option<u64>, now: Duration) -> bool {
        let is_contested = self.last_used.put(port, now).is_some_and(|used| now < used + LATELY);
        while self.last_used.peek_lru().is_some_and(|(_, used)| now >= *used + LATELY) {
            self.last_used.pop_lru();
        }
        if self.sockets.len() > MAX_REMEMBERED {
            self.sockets.pop_lru();
        }
        let Some(inode) = rebindable else { return false };
        let (first_seen, was_contested) =
            *self.sockets.get_or_insert(inode, || (now, is_contested));
        let held = self.held_since.unwrap_or(now);
        if was_contested { first_seen + PROMPT > held } else { first_seen > held + PROMPT }
    }
}

#[test]
fn a_new_socket_is_doubted_if_the_lookup_is_late_or_its_port_is_contested() {
    let mut reuse = PortReuse::default();
    let mut doubts = |port, inode, held, now| {
        reuse.note_drained();
        reuse.note_held(Some(Duration::from_millis(held)));
        reuse.casts_doubt(port, Some(inode), Duration::from_millis(now))
    };
    assert!(!doubts(53, 1, 0, 1), "new, but prompt");
    assert!(!doubts(53, 1, 5, 500), "late, but known");
    assert!(doubts(54, 2, 400, 500), "new and late");
    assert!(doubts(53, 3, 600, 601), "new and contested");
    assert!(!doubts(53, 3, 700, 701), "known by now");
    (1000..6000).for_each(|port| _ = doubts(port, port.into(), 800, 801));
    assert!(doubts(53, 4, 900, 901), "contested, however many ports were used since");
}
