//! What a VM's file under /etc/pve says about it.

use uuid::Uuid;
use xfilter_rules::VmRef;

/// A UUID's last group, which has room for any VM's number in decimal.
const NUMBER_DIGITS: usize = 12;

pub(super) struct Conf {
    pub name: String,
    pub uuid: Uuid,
    /// Such as `net1`, for each NIC that is on no bridge. QEMU itself sends for those.
    pub unbridged: Vec<String>,
}

impl Conf {
    pub fn parse(number: u32, text: &str) -> Self {
        // Pending changes and snapshots are further sections, and the description is in comments.
        let own = text.lines().take_while(|line| !line.starts_with('['));
        let entries = own.filter_map(|line| line.split_once(':')).map(|(key, it)| (key, it.trim()));
        let value =
            |wanted| entries.clone().filter(|(key, _)| *key == wanted).last().map(|it| it.1);
        // A tenant could otherwise pose as another VM's number or UUID.
        let name = value("name")
            .filter(|it| !matches!(VmRef::parse(it), Some(VmRef::Number(_) | VmRef::Uuid(_))));
        let hardware = value("smbios1").and_then(|it| property(it, "uuid")?.parse().ok());
        let is_nic = |key: &str| key.strip_prefix("net").is_some_and(|it| it.parse::<u8>().is_ok());
        let unbridged =
            entries.clone().filter(|(key, it)| is_nic(key) && property(it, "bridge").is_none());
        Self {
            name: name
                .filter(|it| !it.is_empty())
                .map_or_else(|| format!("vm{number}"), Into::into),
            uuid: uuid_of(number, hardware.unwrap_or_default()),
            unbridged: unbridged.map(|(key, _)| key.into()).collect(),
        }
    }
}

fn property<'a>(list: &'a str, key: &str) -> Option<&'a str> {
    list.split(',').find_map(|it| it.trim().strip_prefix(key)?.strip_prefix('='))
}

/// A restored copy shares its original's SMBIOS UUID, and a new VM may get an old one's number. The two
/// together are one VM's alone, on every node.
fn uuid_of(number: u32, hardware: Uuid) -> Uuid {
    let digits = (0..NUMBER_DIGITS).zip(std::iter::successors(Some(number), |it| Some(it / 10)));
    let last_group =
        digits.fold(0, |all, (place, rest)| all | u128::from(rest % 10) << (4 * place));
    Uuid::from_u128(hardware.as_u128() & u128::MAX << (4 * NUMBER_DIGITS) | last_group)
}

pub(super) fn number_in(uuid: Uuid) -> Option<u32> {
    uuid.to_string().rsplit('-').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HARDWARE: &str = "0f8fad5b-d9cb-469f-a165-70867728950e";

    #[test]
    fn only_the_present_configuration_counts() {
        let text = format!(
            "#name: told%0A\nname: web\nnet0: virtio=52:54:00:00:00:01,bridge=vmbr0,firewall=1\n\
             net1: e1000=52:54:00:00:00:02\nsmbios1: base64=1,uuid={HARDWARE}\n\n\
             [PENDING]\nname: later\nnet2: virtio=52:54:00:00:00:03\n\n[before]\nname: earlier\n"
        );
        for text in [text.replace('\n', "\r\n"), text] {
            let Conf { name, uuid, unbridged } = Conf::parse(101, &text);
            assert_eq!((&*name, unbridged), ("web", vec!["net1".into()]));
            assert_eq!(uuid.to_string(), "0f8fad5b-d9cb-469f-a165-000000000101");
        }
    }

    #[test]
    fn a_name_cannot_pose_as_a_number_or_a_uuid() {
        for name in ["", "102", HARDWARE] {
            assert_eq!(Conf::parse(101, &format!("name: {name}")).name, "vm101");
        }
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default()
        })]

        #[test]
        fn any_file_gives_a_uuid_that_tells_its_number(
            number: u32,
            text in r"((name|smbios1|net[0-9]|\[|#|)(: ?|)(uuid=|bridge=|,|0f8fad5bd9cb469fa16570867728950e|\PC){0,4}\n){0,6}",
        ) {
            let conf = Conf::parse(number, &text);
            proptest::prop_assert_eq!(number_in(conf.uuid), Some(number));
            proptest::prop_assert!(!conf.name.is_empty());
        }
    }
}
