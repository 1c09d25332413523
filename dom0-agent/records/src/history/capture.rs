//! An incident's packets. No payload is ever kept.

use anyhow::Result;
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption,
};
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use pcap_file::pcapng::blocks::section_header::{SectionHeaderBlock, SectionHeaderOption};
use xfilter_model::{CapturedPacket, Incident};

pub fn pcapng(incident: &Incident, packets: &[CapturedPacket]) -> Result<Vec<u8>> {
    let Incident { id, vm, detector, symptom, outcome, sender, .. } = incident;
    let sender = sender.as_ref().map(|sender| format!(", sent by {sender}")).unwrap_or_default();
    let about = format!("xFilter incident {id} on {vm}: {detector}, {symptom}{sender}; {outcome}");
    let options = vec![
        SectionHeaderOption::UserApplication(concat!("xFilter ", env!("CARGO_PKG_VERSION")).into()),
        SectionHeaderOption::Common(CommonOption::Comment(about.into())),
    ];
    let section = SectionHeaderBlock { options, ..SectionHeaderBlock::default() };
    let mut writer = PcapNgWriter::with_section_header(Vec::new(), section)?;
    writer.write_pcapng_block(InterfaceDescriptionBlock {
        linktype: DataLink::ETHERNET,
        snaplen: 0,
        options: vec![InterfaceDescriptionOption::IfName(vm.into())],
    })?;
    for CapturedPacket { time, frame_bytes, headers, comment } in packets {
        writer.write_pcapng_block(EnhancedPacketBlock {
            interface_id: 0,
            timestamp: time.as_duration().unsigned_abs(),
            original_len: *frame_bytes,
            data: headers.into(),
            options: vec![EnhancedPacketOption::Common(CommonOption::Comment(comment.into()))],
        })?;
    }
    Ok(writer.into_inner())
}
