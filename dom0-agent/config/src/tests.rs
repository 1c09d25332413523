use proptest::prelude::*;
use proptest::test_runner::{Config as Runs, RngSeed};
use xfilter_model::OnFailure;

use super::*;

const SAMPLE: &str = r#"
[libvirt]
protect = ["Web-*"]
except = ["Web-9"]

[vm.Web-1]
rule-idle = "1m"
ignore = ["port 53"]
listed.destinations = ["port 445"]
covert = { fields = ["ipv4-ttl"], action = "block" }
scrub = ["ttl", "dscp"]

[vm."Web-*"]
rule-idle = "2m"
on-failure = "closed"

[policy]
rule-idle = "3m"
ignore = ["192.0.2.0/24"]
portscan.ports-on-a-host = { suspect = 8 }
listed.destinations = ["203.0.113.0/24"]
scrub = "on"
"#;

fn policy_of(text: &str, name: &str) -> Policy {
    Config::parse(text).unwrap().policy(name.into(), Mode::Observe)
}

#[test]
fn a_name_beats_a_pattern_which_beats_the_host_and_lists_add_up() {
    let idle = ["Web-1", "Web-2", "web-2"].map(|name| policy_of(SAMPLE, name).generation.idle_secs);
    assert_eq!(idle, [60, 120, 180]);
    let policy = policy_of(SAMPLE, "Web-1");
    assert_eq!((policy.on_failure, policy.ignore.len()), (OnFailure::Closed, 2));
    assert_eq!(describe(&policy)["portscan"]["ports-on-a-host"]["confirm"], 8);
    assert_eq!(xfilter_detectors::Needs::of(&policy.detection).listed.len(), 2);
    assert_eq!([policy.scrub.len(), policy_of(SAMPLE, "db").scrub.len()], [2, 5]);
    let libvirt = Config::parse(SAMPLE).unwrap().libvirt;
    assert_eq!(
        ["Web-1", "Web-9", "db"].map(|name| libvirt.domains.includes(name.into())),
        [true, false, false]
    );
}

#[test]
fn a_file_reads_the_same_however_it_was_typed() {
    let messy = format!("\u{feff}{SAMPLE}")
        .replace('\n', "\r\n\r\n")
        .replace(" = ", "\t=\t")
        .replace("on-failure", "On_Failure")
        .replace("closed", "CLOSED")
        .replace("ipv4-ttl", " IPv4_TTL")
        .replace("[policy]", "[Policy]");
    assert_eq!(
        policy_of(&xfilter_rules::decode(messy.as_bytes()), "Web-1"),
        policy_of(SAMPLE, "Web-1")
    );
}

#[test]
fn a_mistake_is_named_by_its_key_and_cause() {
    for (text, expected) in [
        (
            "[policy]\nmode = \"block\"",
            "policy.mode: unknown variant `block`, expected `observe` or `enforce`",
        ),
        ("[policy]\nmodus = 1", "policy.modus: unknown field `modus`"),
        (
            "[policy]\nintrospection = off",
            "line 2, `introspection = off`: string values must be quoted",
        ),
        ("[policy]\nmode = \"observe\"\nMode = \"enforce\"", "policy.mode: it is given twice"),
        ("[vm.a]\nignore = [\"::1\", \"192.0.2.300\"]", "vm.\"a\".ignore[1]: expected an"),
        (
            "[vm.a]\nnever-block = [\"port 53 uid 0\"]",
            "vm.\"a\".never-block[0]: a destination has only",
        ),
        ("[vm.a]\nnever-block = [\"\"]", "vm.\"a\".never-block[0]: expected an"),
        ("[vm.a]\nrule-idle = \"soon\"", "vm.\"a\".rule-idle: expected a duration"),
        (
            "[policy.portscan]\nanywhere.suspect = 2",
            "policy.portscan.anywhere.suspect: expected a whole number from 5",
        ),
        (
            "[policy.portscan]\nanywhere = {suspect = 5, confirm = 6}",
            "policy.portscan.anywhere.confirm: it must not",
        ),
        (
            "[vm]\nmode = \"observe\"",
            "vm.\"mode\": invalid type: string \"observe\", expected a table",
        ),
        ("[policy]\nflood = 5000", "policy.flood: expected a table, with `action`, `packets-per"),
        (
            "[policy]\nlisted.private-networks = [\"172.32.0.0/16\"]",
            "policy.listed.private-networks: 172.32.0.0/16 is not in private",
        ),
        (
            "[policy]\nlisted.private-networks = \"10.0.0.0/8\"",
            "policy.listed.private-networks: expected a list",
        ),
        ("[policy]\nspam.servers = 5", "policy.spam.servers: unknown key, expected `action`"),
        ("[policy]\nspam.action = \"drop\"", "policy.spam.action: unknown variant `drop`"),
        ("[policy]\nbruteforce.ports = [22, 0]", "policy.bruteforce.ports[1]: expected a whole"),
        (
            "[policy]\ncovert.fields = [\"ttl\"]",
            "policy.covert.fields: expected \"on\", \"off\" or a",
        ),
        (
            "[policy]\ncovert.bins = 2048",
            "policy.covert.bins: expected a whole number from 2 to 1024",
        ),
        ("mode = \"observe\"", "mode: unknown key"),
        ("format = 2\nnovelty = 1", "format: this xFilter reads format 1"),
        ("[libvirt]\nprotect = \"*\"", "libvirt.protect: invalid type"),
        ("[brake]\nvms = 1", "brake.vms: 1 VM says nothing of the network"),
    ] {
        let error = Config::parse(text).err().expect(text).to_string();
        assert!(error.starts_with(expected), "{error}");
    }
    assert!(Config::parse(&format!("a = {}", "[".repeat(1_000_000))).is_err());
    assert!(Config::parse(&format!("[policy{}]", ".a".repeat(100_000))).is_err());
}

proptest! {
    #![proptest_config(Runs { rng_seed: RngSeed::Fixed(1), cases: 2000, failure_persistence: None, ..Runs::default() })]

    #[test]
    fn a_damaged_file_gives_a_usable_policy_or_an_error(at in 0..SAMPLE.len(), cut in 0..9usize, junk in ".{0,4}") {
        let text = format!("{}{junk}{}", &SAMPLE[..at], SAMPLE.get(at + cut..).unwrap_or_default());
        if let Ok(config) = Config::parse(&text) {
            let policy = describe(&config.policy("Web-1".into(), Mode::Observe));
            let count = |name| policy["portscan"]["ports-on-a-host"][name].as_u64().unwrap();
            prop_assert!((3..=count("suspect")).contains(&count("confirm")));
        }
    }
}
