//! A pcapng file of traced packets.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use mooring_api::inspect::TracedPacket;
use pcap_file::{
    DataLink,
    pcapng::{
        PcapNgWriter,
        blocks::{
            enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption},
            interface_description::InterfaceDescriptionBlock,
            opt_common::CommonOption,
        },
    },
};

const NO_SNAP_LEN: u32 = 0;

pub(super) struct Capture(PcapNgWriter<Box<dyn Write>>);

impl Capture {
    pub(super) fn create(path: &Path) -> Result<Self> {
        let destination: Box<dyn Write> = if path == "-" {
            ensure!(
                !io::stdout().is_terminal(),
                "a capture is not for a terminal; name a file, or pipe it on"
            );
            Box::new(io::stdout())
        } else {
            Box::new(File::create(path).with_context(|| format!("cannot write {}", path.display()))?)
        };
        let mut writer = PcapNgWriter::new(destination)?;
        writer.write_pcapng_block(InterfaceDescriptionBlock::new(DataLink::RAW, NO_SNAP_LEN))?;
        writer.get_mut().flush()?;
        Ok(Self(writer))
    }

    /// Flushes, so that Wireshark shows each packet as it comes.
    pub(super) fn write(&mut self, packet: &TracedPacket, verdict: String) -> Result<()> {
        self.0.write_pcapng_block(EnhancedPacketBlock {
            interface_id: 0,
            timestamp: packet.time.as_duration().unsigned_abs(),
            original_len: packet.length,
            data: packet.bytes.0.as_slice().into(),
            options: vec![EnhancedPacketOption::Common(CommonOption::Comment(verdict.into()))],
        })?;
        Ok(self.0.get_mut().flush()?)
    }
}
