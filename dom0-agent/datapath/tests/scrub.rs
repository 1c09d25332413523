mod rig;

use etherparse::*;
use proptest::prelude::*;
use rig::*;
use xfilter_datapath::Flags;
use xfilter_model::Scrub;
use xfilter_rules::Proto;

#[derive(Clone, Copy, Debug)]
struct Fields {
    class: u8,
    hops: u8,
    label: u32,
    /// The low four bits of TCP's thirteenth byte, and ECE and CWR.
    tcp: u16,
}

/// With checksums that a library has made.
fn segment(is_ipv6: bool, Fields { class, hops, label, tcp }: Fields) -> Vec<u8> {
    let mut segment = TcpHeader::new(40_000, 80, 7, 512).to_bytes().to_vec();
    segment[12..14].copy_from_slice(&(0x5002 | tcp).to_be_bytes());
    let tcp = TcpHeaderSlice::from_slice(&segment).unwrap();
    let (ethertype, ip, checksum) = if is_ipv6 {
        let ip = Ipv6Header {
            traffic_class: class,
            flow_label: label.try_into().unwrap(),
            payload_length: 20,
            next_header: IpNumber::TCP,
            hop_limit: hops,
            source: [0x20; 16],
            destination: [0x21; 16],
        };
        let checksum = tcp.calc_checksum_ipv6_raw(ip.source, ip.destination, &[]);
        (EtherType::IPV6, ip.to_bytes().to_vec(), checksum)
    } else {
        let mut ip =
            Ipv4Header::new(20, hops, IpNumber::TCP, [192, 0, 2, 9], [192, 0, 2, 1]).unwrap();
        (ip.dscp, ip.ecn) = ((class >> 2).try_into().unwrap(), (class & 3).try_into().unwrap());
        ip.header_checksum = ip.calc_header_checksum();
        (
            EtherType::IPV4,
            ip.to_bytes().to_vec(),
            tcp.calc_checksum_ipv4_raw(ip.source, ip.destination, &[]),
        )
    };
    segment[16..18].copy_from_slice(&checksum.unwrap().to_be_bytes());
    [&[2; 12][..], &ethertype.0.to_be_bytes(), &ip, &segment].concat()
}

#[test]
fn a_scrubbed_packet_is_the_one_that_would_have_been_sent_without_the_channel() {
    let rig = Rig::new("allow port 80");
    let fields = (any::<u8>(), any::<u8>(), 0..1_u32 << 20, 0..64_u16)
        .prop_map(|(class, hops, label, tcp)| Fields { class, hops, label, tcp: tcp << 6 });
    let check = |(is_ipv6, dirty, scrub): (bool, Fields, Vec<Scrub>)| {
        rig.datapath.control.set_flags(Flags { scrub: &scrub, ..Flags::default() });
        let clean = scrub.iter().fold(dirty, |it, field| match field {
            Scrub::Dscp => Fields { class: it.class & 3, ..it },
            Scrub::Ecn => Fields { class: it.class & !3, tcp: it.tcp & 0xe00, ..it },
            Scrub::Reserved => Fields { tcp: it.tcp & 0x1c0, ..it },
            Scrub::FlowLabel => Fields { label: 0, ..it },
            Scrub::Ttl => Fields { hops: 64, ..it },
        });
        prop_assert_eq!(
            rig.datapath.as_sent(&segment(is_ipv6, dirty)).unwrap(),
            segment(is_ipv6, clean)
        );
        Ok(())
    };
    let cases = (any::<bool>(), fields, prop::sample::subsequence(Scrub::ALL.to_vec(), 0..=5));
    runner(5000).run(&cases, check).unwrap();
}

#[test]
fn what_is_for_the_link_keeps_the_hop_limit_that_it_needs() {
    let rig = Rig::new("");
    rig.datapath.control.set_flags(Flags { scrub: Scrub::ALL, ..Flags::default() });
    let mut solicitation = frame(&flow(Proto::ICMP, "2001:db8::1", 0), 0);
    solicitation[54] = 135;
    let groups = ["224.0.0.18", "ff02::fb"].map(|group| frame(&flow(Proto::UDP, group, 5353), 0));
    for (mut bytes, at) in [solicitation].into_iter().chain(groups).zip([21, 22, 21]) {
        for (hops, expected) in [(255, 255), (1, 1), (77, 1)] {
            bytes[at] = hops;
            assert_eq!(rig.datapath.as_sent(&bytes).unwrap()[at], expected);
        }
    }
    for (group, at) in [("224.0.1.1", 22), ("239.1.1.1", 22), ("ff05::101", 21)] {
        let mut bytes = frame(&flow(Proto::UDP, group, 123), 0);
        for (hops, expected) in [(1, 1), (8, 64)] {
            bytes[at] = hops;
            assert_eq!(rig.datapath.as_sent(&bytes).unwrap()[at], expected, "{group}");
        }
    }
}
