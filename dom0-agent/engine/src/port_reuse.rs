//! Guards against a UDP port that changed hands while a packet from it was on its way.
//!
//! Nothing in a socket says when it was made. The kernel picks ports at random, so those are not
//! reused soon, but one that programs ask for by number can be rebound the moment it is free.

use std::time::Duration;

use lru::LruCache;
use xfilter_model::Lifetime;
use xfilter_rules::{Flow, Sender};

use crate::{Attribution, Doubt};

/// A packet takes less than this from `send` to its lookup, unless the agent is behind.
const PROMPT: Duration = Duration::from_millis(10);
/// On an overloaded host a packet can wait this long in the guest's own ring, where no clock of ours
/// sees it. So for that long, one may still come from the process that had a port before.
const LINGER: Duration = Duration::from_millis(500);
/// A port is contested if another socket sent from it this lately.
const LATELY: Duration = Duration::from_secs(1);
const MAX_REMEMBERED: usize = 2048;

/// How far the socket that was found can be taken for the one that sent the packet.
#[derive(Debug, PartialEq, Eq)]
enum Trust {
    Whole,
    /// It may be younger than the packet, but no other user has been seen at the port lately. That
    /// is enough for its rules to apply, and not for blame.
    SameUser,
    None,
}

struct Use {
    last: Duration,
    /// The last user who was found there, and the process if the last lookup named one.
    uid: Option<u32>,
    pid: Option<u32>,
    /// When the user last was another than the one before.
    changed_hands: Option<Duration>,
}

pub struct PortReuse {
    /// No packet that is still to be judged was held before this.
    held_since: Option<Duration>,
    /// The same for the packets before. One whose time was noted then may be queued only now.
    held_before: Duration,
    /// By inode: a packet that was held before this time may be an earlier socket's.
    sockets: LruCache<u64, Duration>,
    ports: LruCache<u16, Use>,
}

impl Default for PortReuse {
    fn default() -> Self {
        let (sockets, ports) = (LruCache::unbounded(), LruCache::unbounded());
        Self { held_since: None, held_before: Duration::ZERO, sockets, ports }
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
        self.held_before = self.held_since.take().unwrap_or(self.held_before);
    }

    /// Takes the name off a sender that may have got its port after the packet left. `rebindable` is
    /// the socket's inode, if it chose that port.
    pub fn check(
        &mut self,
        flow: &Flow,
        found: Attribution,
        rebindable: Option<u64>,
        now: Duration,
    ) -> Attribution {
        if !flow.proto.is_udp() {
            return found;
        }
        let suspects = match self.review((flow.src_port, &found.sender), rebindable, now) {
            Trust::Whole => return found,
            Trust::SameUser if found.suspects.is_empty() => vec![found.sender],
            Trust::SameUser => found.suspects,
            Trust::None => Vec::new(),
        };
        Attribution { suspects, ..Attribution::unknown(Doubt::PortReused, Lifetime::Packet) }
    }

    fn review(
        &mut self,
        (port, sender): (u16, &Sender),
        rebindable: Option<u64>,
        now: Duration,
    ) -> Trust {
        while self.ports.peek_lru().is_some_and(|(_, used)| now >= used.last + LATELY) {
            self.ports.pop_lru();
        }
        let (uid, pid) = (sender.uid(), sender.process().map(|process| process.pid));
        let trusted_from = match self.ports.peek(&port) {
            None => now.saturating_sub(PROMPT),
            Some(used) if pid.is_some() && used.pid == pid => now + PROMPT,
            Some(_) => now + LINGER,
        };
        let used =
            self.ports.get_or_insert_mut(port, || Use { last: now, uid, pid, changed_hands: None });
        if uid.zip(used.uid).is_some_and(|(new, old)| new != old) {
            used.changed_hands = Some(now);
        }
        (used.last, used.uid, used.pid) = (now, uid.or(used.uid), pid);
        let is_shared = used.changed_hands.is_some_and(|time| now < time + LATELY);

        if self.sockets.len() > MAX_REMEMBERED {
            self.sockets.pop_lru();
        }
        let Some(inode) = rebindable else { return Trust::Whole };
        let held = self.held_since.unwrap_or(self.held_before);
        match (held < *self.sockets.get_or_insert(inode, || trusted_from), is_shared) {
            (false, _) => Trust::Whole,
            (true, false) => Trust::SameUser,
            (true, true) => Trust::None,
        }
    }
}

#[cfg(test)]
mod tests {
    use xfilter_rules::Process;

    use super::*;

    /// The socket's inode is its process's and its user's number too, above the last digit.
    fn trust(reuse: &mut PortReuse, port: u16, inode: u32, held: Option<u64>, now: u64) -> Trust {
        reuse.note_drained();
        reuse.note_held(held.map(Duration::from_millis));
        let process = Process { pid: inode / 10, uid: inode / 10, ..Process::default() };
        reuse.review(
            (port, &Sender::Process(process)),
            Some(inode.into()),
            Duration::from_millis(now),
        )
    }

    #[test]
    fn a_new_socket_is_doubted_if_the_lookup_is_late_or_its_port_is_contested() {
        let reuse = &mut PortReuse::default();
        assert_eq!(trust(reuse, 53, 10, Some(0), 1), Trust::Whole, "new, but prompt");
        assert_eq!(trust(reuse, 53, 10, Some(5), 500), Trust::Whole, "late, but known");
        assert_eq!(trust(reuse, 54, 20, Some(400), 500), Trust::SameUser, "new and late");
        assert_eq!(trust(reuse, 53, 11, Some(550), 551), Trust::SameUser, "new and contested");
        assert_eq!(trust(reuse, 53, 11, Some(570), 571), Trust::Whole, "but by its own process");
        assert_eq!(trust(reuse, 53, 30, Some(600), 601), Trust::None, "by another user");
        assert_eq!(trust(reuse, 53, 30, Some(1200), 1201), Trust::Whole, "known by now");
        (1000..6000).for_each(|port| _ = trust(reuse, port, port.into(), Some(1300), 1301));
        assert_eq!(trust(reuse, 53, 40, Some(1400), 1401), Trust::None, "however many ports since");
    }

    #[test]
    fn a_packet_whose_time_was_taken_before_it_was_queued_is_still_late() {
        let reuse = &mut PortReuse::default();
        reuse.note_held(Some(Duration::from_millis(100)));
        assert_ne!(trust(reuse, 53, 10, None, 300), Trust::Whole);
    }

    #[test]
    fn an_earlier_sockets_packet_that_lingered_in_the_guest_is_not_the_successors() {
        let reuse = &mut PortReuse::default();
        trust(reuse, 53, 10, Some(0), 1);
        trust(reuse, 53, 20, Some(5), 6);
        assert_eq!(trust(reuse, 53, 20, Some(60), 61), Trust::None);
    }
}
