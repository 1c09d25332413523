use std::time::Duration;

use jiff::Timestamp;
use xfilter_rules::*;

const T0: Timestamp = Timestamp::UNIX_EPOCH;

fn web() -> VmId {
    VmId { name: "web".into(), uuid: None }
}

fn process(pid: u32, uid: u32) -> Process {
    Process { pid, uid, comm: "nmap".into(), boot: 7, start_ns: pid.into(), ..Process::default() }
}

fn child_of(parent: &Process, pid: u32) -> Process {
    let link = Parent { pid: parent.pid, comm: parent.comm.clone(), start_ns: parent.start_ns };
    Process { parents: [vec![link], parent.parents.clone()].concat(), ..process(pid, parent.uid) }
}

#[derive(Default)]
struct Host {
    book: Rulebook,
    settings: Generation,
}

impl Host {
    fn with(rules: &str) -> Self {
        let mut host = Self::default();
        let rules = parse_file(rules).unwrap().into_iter().map(|(_, rule)| rule).collect();
        host.book.apply(&host.book.add(rules, T0).unwrap());
        host
    }

    fn convict(&mut self, culprit: Culprit, victim: u32) -> Result<(), GenerateError> {
        let target = parse_rule(&format!("deny ip 192.0.2.{victim} proto tcp")).unwrap().target;
        let change = self.book.generate(&web(), (&culprit, 1000), target, &self.settings, T0)?;
        self.book.apply(&change);
        Ok(())
    }

    fn scan(&mut self, process: Process, victim: u32) {
        self.convict(Culprit::Process(process), victim).unwrap();
    }

    fn texts(&self) -> Vec<String> {
        self.book.entries().map(|entry| entry.rule.to_string()).collect()
    }

    fn denies_in(&self, situation: Situation, opens: bool, sender: &Sender) -> bool {
        let (src, dst) = ("192.0.2.200".parse().unwrap(), "192.0.2.1".parse().unwrap());
        let flow = Flow { proto: Proto::TCP, src, dst, src_port: 4000, dst_port: 80 };
        let rules = self.book.entries().map(|entry| (entry.id, &entry.rule));
        matches!(
            decide(
                rules,
                &Question { flow, situation, opens, distrusts_unknown: false, is_unheld: false },
                sender
            ),
            Verdict::Deny(_)
        )
    }

    fn denies(&self, process: Process) -> bool {
        self.denies_in(Situation::Initiated, true, &Sender::Process(process))
    }
}

#[test]
fn allow_beats_deny_in_any_order() {
    for rules in ["deny port 80\nallow uid 5", "allow uid 5\ndeny port 80"] {
        assert!(!Host::with(rules).denies(process(1, 5)));
        assert!(Host::with(rules).denies(process(1, 6)));
    }
}

#[test]
fn selectors_match_subtrees_descendants_and_names() {
    let within = |cgroup: &str| Process { cgroup: Some(cgroup.into()), ..process(9, 0) };
    let host = Host::with("deny cgroup /a/b");
    assert!(host.denies(within("/a/b")) && host.denies(within("/a/b/c")));
    assert!(!host.denies(within("/a/bc")) && !host.denies(process(9, 0)));

    let host = Host::with("deny ancestor 9");
    assert!(host.denies(process(9, 0)) && host.denies(child_of(&child_of(&process(9, 0), 10), 11)));
    assert!(!host.denies(child_of(&process(8, 0), 10)));

    assert!(Host::with("deny comm nmap").denies(process(9, 0)));
    assert!(!Host::with("deny comm nma").denies(process(9, 0)));
}

#[test]
fn a_generated_rule_spares_a_reused_pid_and_older_children() {
    let mut host = Host::default();
    let scanner = process(100, 501);
    host.scan(scanner.clone(), 1);
    assert_eq!(host.texts(), ["deny ip 192.0.2.1 port * vm web pid 100 uid 501"]);
    assert!(host.denies(scanner.clone()));
    assert!(!host.denies(Process { start_ns: 5000, ..scanner.clone() }));
    assert!(!host.denies(Process { boot: 8, ..scanner.clone() }));
    assert!(host.denies(child_of(&child_of(&scanner, 1001), 1002)));
    assert!(!host.denies(child_of(&child_of(&scanner, 999), 1002)));
}

#[test]
fn unknown_senders_pass_unless_they_open_a_flow_to_what_a_generated_rule_names() {
    let mut host = Host::with("deny ip 192.0.2.1 uid 5");
    assert!(!host.denies_in(Situation::Initiated, true, &Sender::Unknown));
    host.scan(process(100, 501), 1);
    assert!(host.denies_in(Situation::Initiated, true, &Sender::Unknown));
    assert!(!host.denies_in(Situation::Initiated, false, &Sender::Unknown));
    assert!(!host.denies_in(Situation::Initiated, true, &Sender::Kernel));
}

#[test]
fn five_rules_against_a_process_become_one() {
    let mut host = Host::default();
    (1..=5).for_each(|victim| host.scan(process(100, 501), victim));
    assert_eq!(host.texts(), ["deny ip * port * vm web pid 100 uid 501"]);
    assert!(!host.denies(Process { start_ns: 1, ..process(100, 501) }));
}

#[test]
fn five_processes_become_their_user_and_spare_accepted_flows() {
    let mut host = Host::default();
    (1..=4).for_each(|pid| host.scan(process(pid, 501), 1));
    assert_eq!(host.texts().len(), 4);
    host.scan(process(5, 501), 1);
    assert_eq!(host.texts(), ["deny ip 192.0.2.1 port * vm web pid * uid 501 initiated"]);
    let sender = Sender::Process(process(6, 501));
    assert!(host.denies_in(Situation::Initiated, true, &sender));
    assert!(!host.denies_in(Situation::Accepted, false, &sender));
    assert!(!host.denies_in(Situation::Essential, true, &sender));
}

#[test]
fn a_user_rule_is_narrowed_to_a_shared_service_but_not_to_a_login() {
    for (cgroup, suffix) in [
        ("/system.slice/php.service", " cgroup /system.slice/php.service"),
        ("/user.slice/user-33.slice/session-1.scope", ""),
        ("/", ""),
    ] {
        let mut host = Host::default();
        (1..=5)
            .for_each(|n| host.scan(Process { cgroup: Some(cgroup.into()), ..process(n, 33) }, n));
        assert_eq!(
            host.texts(),
            [format!("deny ip * port * vm web pid * uid 33{suffix} initiated")]
        );
    }
}

#[test]
fn rules_of_any_width_against_five_users_become_one_for_the_vm() {
    let mut host = Host::with("deny vm web uid 9 port 25");
    host.convict(Culprit::User { uid: 5, cgroup: None }, 1).unwrap();
    (1..=4).for_each(|n| host.scan(process(n, n), 1));
    assert_eq!(host.texts()[1..], ["deny ip 192.0.2.1 port * vm web pid * uid * initiated"]);
}

#[test]
fn the_operator_can_cap_the_width() {
    let mut host = Host::default();
    host.settings.widest = Width::Process;
    (1..=6).for_each(|pid| host.scan(process(pid, 501), 1));
    assert_eq!(host.texts().len(), 6);
    assert_eq!(
        host.convict(Culprit::User { uid: 5, cgroup: None }, 1),
        Err(GenerateError::TooWide)
    );
}

#[test]
fn unattributed_rules_stay_narrow() {
    let mut host = Host::default();
    (1..=6).for_each(|victim| host.convict(Culprit::Unattributed, victim).unwrap());
    assert_eq!(host.texts().len(), 6);
    assert_eq!(host.texts()[0], "deny ip 192.0.2.1 port * proto tcp vm web pid * uid * initiated");
}

#[test]
fn nothing_is_generated_against_what_an_allow_covers() {
    let mut host = Host::with("allow ip 192.0.2.0/24 uid 998");
    assert_eq!(host.convict(Culprit::Process(process(1, 998)), 1), Err(GenerateError::Allowed(1)));
}

#[test]
fn hits_postpone_expiry_but_not_past_a_day() {
    let at = |minutes: u64| T0 + Duration::from_secs(minutes * 60);
    let mut host = Host::with("deny port 25");
    host.scan(process(1, 501), 1);
    assert_eq!(host.book.expire(at(29)).removed.len(), 0);
    assert_eq!(host.book.expire(at(30)).removed.len(), 1);
    host.book.record_hits(2, 1, at(24 * 60 - 2));
    assert_eq!(host.book.expire(at(24 * 60 - 1)).removed.len(), 0);
    assert_eq!(host.book.expire(at(24 * 60)).removed[0].id, 2);
}

#[test]
fn adding_twice_keeps_one_rule_and_ids_are_not_reused() {
    let mut host = Host::with("deny port 25\ndeny port 25\ndeny port 26");
    assert_eq!(host.texts().len(), 2);
    host.book.apply(&host.book.remove(2).unwrap());
    assert_eq!(host.book.remove(2), Err(BookError::NoSuchRule(2)));
    let rules = ["deny port 25", "deny port 27"].map(|text| parse_rule(text).unwrap()).to_vec();
    let ids: Vec<_> =
        host.book.add(rules, T0).unwrap().added.iter().map(|entry| entry.id).collect();
    assert_eq!(ids, [1, 3]);
}

#[test]
fn adding_a_rule_again_never_shortens_its_life() {
    let host = Host::with("deny port 25\ndeny port 25 expires 2001-01-01T00:00:00Z");
    assert_eq!(host.book.entries().map(|entry| entry.rule.expires).collect::<Vec<_>>(), [None]);
}

#[test]
fn a_lying_guest_cannot_make_a_rule_that_would_not_load() {
    let outcome = Host::default().convict(Culprit::Process(process(0, 501)), 1);
    assert_eq!(outcome, Err(GenerateError::Inexpressible));
}

#[test]
fn initiated_spares_what_accepted_flows_depend_on() {
    assert!(!Host::with("deny initiated").denies_in(Situation::Essential, false, &Sender::Kernel));
    assert!(Host::with("deny").denies_in(Situation::Essential, false, &Sender::Kernel));
}

#[test]
fn a_new_allow_lifts_the_generated_rules_that_it_covers() {
    let lifts = |allow: &str| {
        let mut host = Host::with("deny ip 192.0.2.1 vm web uid 5");
        host.scan(Process { cgroup: Some("/a/b".into()), ..process(9, 5) }, 1);
        let change = host.book.add(vec![parse_rule(allow).unwrap()], T0).unwrap();
        change.removed.iter().map(|entry| entry.id).collect::<Vec<_>>()
    };
    for allow in ["allow", "allow vm web uid 5", "allow ip 192.0.2.0/24 pid 9", "allow cgroup /a"] {
        assert_eq!(lifts(allow), [2], "{allow}");
    }
    for other in ["allow vm db", "allow uid 6", "allow port 80", "allow comm x", "deny uid 5"] {
        assert_eq!(lifts(other), [0; 0], "{other}");
    }
}

#[test]
fn a_shared_book_keeps_to_its_own_ids() {
    let (mut book, now) = (Rulebook::default(), Timestamp::UNIX_EPOCH);
    let add = |book: &mut Rulebook, text| {
        let change = book.add(vec![parse_rule(text).unwrap()], now).unwrap();
        book.apply(&change);
        change.added[0].clone()
    };
    book.share(Some(100));
    let own = add(&mut book, "deny port 1");
    let foreign =
        xfilter_rules::Entry { id: 500, rule: parse_rule("deny").unwrap(), ..own.clone() };
    book.apply(&xfilter_rules::Change { added: vec![foreign], removed: Vec::new() });
    assert_eq!((own.id, add(&mut book, "deny port 2").id), (100, 101));
    book.share(None);
    assert_eq!(add(&mut book, "deny port 3").id, 501);
}

#[test]
fn an_unattributed_rule_stops_only_senders_that_cannot_be_named() {
    let mut host = Host::default();
    host.convict(Culprit::Unattributed, 1).unwrap();
    let denies = |sender| host.denies_in(Situation::Initiated, true, &sender);
    assert!(denies(Sender::Unknown));
    assert!(!denies(Sender::Process(process(7, 501))) && !denies(Sender::Kernel));
    assert!(!denies(Sender::User { uid: 501, cgroup: None }));
}

#[test]
fn a_full_host_takes_a_generated_rule_its_own_export_and_the_allow_that_lifts_it() {
    let full: String = (0..MAX_RULES).map(|uid| format!("deny port 1 uid {uid}\n")).collect();
    let mut host = Host::with(&full);
    host.scan(process(7, 501), 1);
    let export = |host: &Host| -> String {
        host.book.entries().map(|entry| format!("{}\n", Full(&entry.rule))).collect()
    };
    assert_eq!(Host::with(&export(&host)).texts().len(), MAX_RULES + 1);

    let add = |text| host.book.add(vec![parse_rule(text).unwrap()], T0);
    assert_eq!(add("deny port 2"), Err(BookError::Full));
    let lift = add("allow uid 501").unwrap();
    assert_eq!(lift.removed.len(), 1);
    host.book.apply(&lift);
    assert_eq!(export(&Host::with(&export(&host))), export(&host));
}

#[test]
fn a_bare_port_is_tcps_or_udps_and_rules_against_other_protocols_keep_theirs() {
    let target = |text| parse_rule(text).unwrap().target;
    assert!(!target("deny port 22").covers(&target("deny port 22 proto 132")));
    let (mut book, culprit) = (Rulebook::default(), Culprit::Process(process(7, 501)));
    for (proto, host) in [132, 6, 6, 17, 6].into_iter().zip(1..) {
        let attack = parse_rule(&format!("deny ip 192.0.2.{host} port 22 proto {proto}")).unwrap();
        let settings = Generation::default();
        book.apply(&book.generate(&web(), (&culprit, 0), attack.target, &settings, T0).unwrap());
        let covers = |entry: &Entry| {
            entry.rule.target.covers(&target("deny ip 192.0.2.1 port 22 proto 132"))
        };
        assert!(book.entries().any(covers));
    }
    assert_eq!(book.entries().count(), 1);
}
