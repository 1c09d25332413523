use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use xfilter_rules::*;

fn canonical(text: &str) -> String {
    Full(&parse_rule(text).unwrap()).to_string()
}

#[test]
fn the_papers_lines_parse_as_they_stand() {
    for line in ["deny ip * port * vm 1 pid 1234 uid 501", "deny ip * port * vm 1 pid * uid 501"] {
        assert_eq!(canonical(line), line);
    }
}

#[test]
fn fields_come_in_any_order_and_case_and_default_to_wildcards() {
    assert_eq!(
        canonical("DENY\tUid 7 Proto TCP  ip 2001:DB8::/32 comm \"Web Content\" port 1-9 # why"),
        "deny ip 2001:db8::/32 port 1-9 proto tcp vm * pid * uid 7 comm \"Web Content\""
    );
    assert_eq!(canonical("deny ip ::ffff:192.0.2.0/120"), canonical("deny ip 192.0.2.0/24"));
}

#[test]
fn a_file_saved_on_any_system_reads_the_same() {
    let clean = include_str!("../examples/host.rules");
    let expected = parse_file(clean).unwrap();
    assert_eq!(expected.len(), 5);
    let utf16: Vec<u8> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        clean.replace('\n', "\r\n").into_bytes(),
        clean.replace('\n', "\r").into_bytes(),
        clean.replace(' ', "\t").into_bytes(),
        clean.replace(' ', "\u{a0}").into_bytes(),
        format!("\u{feff}{clean}").into_bytes(),
        [clean.as_bytes(), b"# caf\xe9"].concat(),
        utf16,
    ] {
        assert_eq!(parse_file(&decode(&bytes)).unwrap(), expected);
    }
}

#[test]
fn mistakes_are_located_and_explained() {
    for (text, column, expected) in [
        ("block ip *", 1, "allow or deny"),
        ("deny port 70000", 11, "a port from 0 to 65535"),
        ("deny port 9-1", 11, "lower port first"),
        ("deny port", 10, "a port"),
        ("deny ip 192.0.2.7/24", 9, "the network 192.0.2.0/24"),
        ("deny ip 010.0.0.1", 9, "an IP address"),
        ("deny uid root", 10, "numeric user id"),
        ("deny uid 1 uid 2", 12, "only once"),
        ("deny proto icmp port 1", 17, "tcp or udp"),
        ("deny comm a-name-that-is-too-long", 11, "15 bytes"),
        ("deny comm \"open", 11, "closing quote"),
        ("deny vm ../x", 9, "a VM's name"),
        ("deny idle 5m", 6, "origin auto"),
        ("allow vm a origin auto", 12, "deny rule"),
        ("# xfilter rules, format 2", 25, "upgrade"),
        ("\u{feff}# xfilter rules, format 2", 25, "upgrade"),
    ] {
        let error = parse_file(&format!("allow uid 0\n\n{text}\n")).unwrap_err();
        assert_eq!((error.line, error.column), (3, column), "{text}");
        assert!(error.expected.contains(expected), "{text}: {error}");
    }
}

#[test]
fn control_characters_are_not_echoed() {
    assert!(!parse_rule("deny \x1b[2J").unwrap_err().to_string().contains('\x1b'));
}

#[test]
fn oversized_input_is_refused() {
    assert!(parse_file(&"x".repeat(10_000)).unwrap_err().expected.contains("at most"));
    assert_eq!(parse_file(&"deny\n".repeat(MAX_RULES + 1)).unwrap_err().line, MAX_RULES + 1);
}

#[test]
fn the_full_form_keeps_origin_expiry_and_identity() {
    let line = "deny ip 192.0.2.1 port * vm web pid 9 uid 5 expires 2030-01-01T00:00:00Z \
                origin auto idle 1800s process ab12:100:200 service /system.slice/a.service";
    assert_eq!(canonical(line), line);
}

#[test]
fn durations_read_as_people_write_them() {
    for (text, secs) in [("90", 90), ("30m", 1800), ("1h30m", 5400), ("2 Days", 172_800)] {
        assert_eq!(parse_duration(text).unwrap().as_secs(), secs);
    }
    assert!(["0", "-5m", "soon", ""].iter().all(|text| parse_duration(text).is_none()));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn whatever_parses_prints_to_the_same_rule(
        text in r#"(deny|allow)( (ip (\*|10\.0\.0\.[0-9](/3[0-3])?|::ffff:0:0/9[5-7])|port [0-9-]{1,5}|proto (tcp|58|[0-9]{1,3})|vm [a-c0-2*]{1,3}|[pu]id [0-9*]{1,2}|(comm|cgroup) "?/?\PC{0,4}"?|initiated|\PC{0,3})){0,4}"#
    ) {
        if let Ok(rule) = parse_rule(&text) {
            prop_assert_eq!(parse_rule(&Full(&rule).to_string()), Ok(rule));
        }
    }

    #[test]
    fn arbitrary_bytes_give_rules_or_a_located_error(bytes: Vec<u8>) {
        if let Err(error) = parse_file(&decode(&bytes)) {
            prop_assert!(error.line >= 1 && error.line <= bytes.len() && error.column >= 1);
        }
    }
}
