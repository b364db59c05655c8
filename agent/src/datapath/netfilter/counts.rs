//! Reads the sets that count packets, without the rest of our tables.

use std::net::IpAddr;

use anyhow::Result;
use mooring_api::{Family, inspect::Counters};

use super::{COUNTER_SETS, Element, Socket, TABLE, Tables, elements::Set, table_family, wire};

/// Each served address, the mark of its holder, and its counts.
pub(crate) fn of_all(socket: &Socket) -> Result<Vec<(IpAddr, u32, Counters)>> {
    let (mut holders, mut tables) = (Vec::new(), Tables::default());
    for family in Family::ALL {
        // The marks first: if the holder changes meanwhile, the old one's counts must not pass for the new one's.
        for set in [Set::Holders, Set::Balanced] {
            let elements =
                wire::decode(family, set, socket.elements(table_family(family), TABLE, set.into())?);
            holders.extend(elements.iter().flatten().filter_map(Element::holder));
        }
        tables.read_counts(socket, family)?;
    }
    Ok(holders.into_iter().map(|(address, mark)| (address, mark, counters(&tables, address))).collect())
}

pub(crate) fn of_address(socket: &Socket, address: IpAddr) -> Result<Counters> {
    let mut tables = Tables::default();
    for set in COUNTER_SETS {
        let count = socket.count(set, address)?;
        tables.counts.entry(address).or_default().extend(count.map(|traffic| (set, traffic)));
    }
    Ok(counters(&tables, address))
}

fn counters(tables: &Tables, address: IpAddr) -> Counters {
    let mut counters = Counters::default();
    tables.add_counts(address, &mut counters);
    counters
}
