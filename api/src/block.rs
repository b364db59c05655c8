//! One entry of a class's or a pool's address list, and the walk through several.

use std::{net::IpAddr, str::FromStr};

use itertools::Itertools;

use crate::{
    Family,
    limits::EXCLUSIONS_PER_CLASS,
    range::{ParseError, Range},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub range: Range,
    /// The first and last address that may be given out, as numbers.
    usable: (u128, u128),
    is_cidr: bool,
    /// How many addresses lie from one that is given out to the next: more than one if each stands for a prefix.
    step: u128,
}

fn number(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

fn address(family: Family, number: u128) -> IpAddr {
    match family {
        Family::IPv4 => IpAddr::from((number as u32).to_be_bytes()),
        Family::IPv6 => IpAddr::from(number.to_be_bytes()),
    }
}

/// An IPv4 CIDR shorter than /31 keeps back its network and broadcast address.
impl FromStr for Block {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (range, is_cidr): (Range, _) = (text.parse()?, text.contains('/'));
        let first = number(range.first());
        let last = number(range.last());
        let trim = u128::from(is_cidr && range.family() == Family::IPv4 && last - first > 1);
        Ok(Self { range, usable: (first + trim, last - trim), is_cidr, step: 1 })
    }
}

/// Keeps back nothing.
impl From<Range> for Block {
    fn from(range: Range) -> Self {
        Self { range, usable: (number(range.first()), number(range.last())), is_cidr: false, step: 1 }
    }
}

impl Block {
    /// Leaves out the first and last address, unless there are no others.
    pub(crate) fn without_ends(self) -> Self {
        let (family, (first, last)) = (self.range.family(), self.usable);
        if last - first < 2 {
            return self;
        }
        Range { first: address(family, first + 1), last: address(family, last - 1) }.into()
    }

    pub fn parse_list(written: &[String]) -> Result<Vec<Self>, String> {
        if written.is_empty() {
            return Err("parameters: addresses must list a CIDR, a first-last range or an address".into());
        }
        let parse = |(at, text): (usize, &String)| {
            text.parse().map_err(|error| format!("parameters: addresses[{at}]: {error}"))
        };
        written.iter().enumerate().map(parse).collect()
    }

    /// Has an IPv6 block give out prefixes of this length, each by its first address.
    pub fn cut_into_prefixes(&mut self, length: u8) -> Result<(), String> {
        if self.range.family() == Family::IPv4 {
            return Ok(());
        }
        let host_bits = u128::MAX.checked_shr(length.into()).unwrap_or(0);
        if self.usable.0 & host_bits != 0 || self.usable.1 & host_bits != host_bits {
            return Err(format!(
                "{} is not made of whole /{length} prefixes; write a CIDR that is",
                self.range
            ));
        }
        self.step = host_bits.saturating_add(1);
        Ok(())
    }

    /// Cuts a class's `exclude` out of its blocks. It comes last, so that the pieces keep back what the whole did.
    pub fn exclude(blocks: &[Self], written: &[String]) -> Result<Vec<Self>, String> {
        if written.len() > EXCLUSIONS_PER_CLASS {
            return Err(format!(
                "parameters: exclude has over {EXCLUSIONS_PER_CLASS} entries; join some into ranges"
            ));
        }
        let mut left = blocks.to_vec();
        for (at, text) in written.iter().enumerate() {
            let hole: Range = text.parse().map_err(|error| format!("parameters: exclude[{at}]: {error}"))?;
            // Most likely mistyped, and then the address that was meant would be given out.
            if !blocks.iter().any(|block| block.range.overlaps(&hole)) {
                return Err(format!(
                    "parameters: exclude[{at}]: {hole} is in none of the class's addresses; correct or remove it"
                ));
            }
            left = left.into_iter().flat_map(|block| block.around(hole)).flatten().collect();
        }
        if left.is_empty() && !blocks.is_empty() {
            return Err("parameters: exclude leaves no address; narrow it, or add to addresses".into());
        }
        Ok(left)
    }

    /// What is left below and above `hole`. A prefix that it touches goes whole.
    fn around(self, hole: Range) -> [Option<Self>; 2] {
        if !self.range.overlaps(&hole) {
            return [Some(self), None];
        }
        let family = self.range.family();
        let piece = |first: u128, last: u128| {
            let usable = (self.usable.0.max(first), self.usable.1.min(last));
            (usable.0 <= usable.1).then(|| {
                let range = Range { first: address(family, first), last: address(family, last) };
                Self { range, usable, is_cidr: false, step: self.step }
            })
        };
        let host_bits = self.step - 1;
        let below = (number(hole.first()) & !host_bits).checked_sub(1);
        let above = (number(hole.last()) | host_bits).checked_add(1);
        [
            below.and_then(|last| piece(number(self.range.first()), last)),
            above.and_then(|first| piece(first, number(self.range.last()))),
        ]
    }

    /// Whether `ip` is one that may be given out.
    pub fn gives(&self, ip: IpAddr) -> bool {
        self.range.family() == Family::of(ip)
            && (self.usable.0..=self.usable.1).contains(&number(ip))
            && number(ip).is_multiple_of(self.step)
    }

    /// How many addresses of one family may be given out. One that two blocks hold counts once.
    pub fn size(blocks: &[Self], family: Family) -> u128 {
        let spans = blocks.iter().filter(|block| block.range.family() == family).map(|block| block.usable);
        let merged =
            spans.sorted().coalesce(|a, b| if b.0 <= a.1 { Ok((a.0, a.1.max(b.1))) } else { Err((a, b)) });
        let step = step(blocks, family);
        merged.fold(0, |size, (first, last)| size.saturating_add((last - first) / step).saturating_add(1))
    }

    /// Keeps back the first address of an IPv6 CIDR, which the routers on its link answer for.
    pub fn keep_back_router_anycast(&mut self) {
        if self.is_cidr && self.range.family() == Family::IPv6 && self.usable.1 - self.usable.0 > 1 {
            self.usable.0 += 1;
        }
    }
}

/// The blocks of one class and family all have the same.
fn step(blocks: &[Block], family: Family) -> u128 {
    blocks.iter().find(|block| block.range.family() == family).map_or(1, |block| block.step)
}

/// The first free address after `previous`, going round the blocks in their order.
///
/// `taken_until` gives the last address of a taken run that starts at its argument,
/// so the time depends on how many runs are taken and not on the blocks' size.
pub fn next_free(
    blocks: &[Block],
    family: Family,
    previous: Option<IpAddr>,
    mut taken_until: impl FnMut(IpAddr) -> Option<IpAddr>,
) -> Option<IpAddr> {
    let mut spans: Vec<_> =
        blocks.iter().filter(|block| block.range.family() == family).map(|block| block.usable).collect();
    if let Some(previous) = previous.map(number)
        && let Some(at) = spans.iter().position(|&(first, last)| (first..=last).contains(&previous))
    {
        spans.rotate_left(at);
        let (first, last) = spans.remove(0);
        if previous < last {
            spans.insert(0, (previous + 1, last));
        }
        spans.push((first, previous));
    }
    let step = step(blocks, family);
    spans.into_iter().find_map(|(mut next, last)| {
        loop {
            next = next.checked_next_multiple_of(step).filter(|&next| next <= last)?;
            match taken_until(address(family, next)) {
                Some(end) => next = number(end).checked_add(1)?,
                None => return Some(address(family, next)),
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blocks(written: &[&str]) -> Vec<Block> {
        written.iter().map(|text| text.parse().unwrap()).collect()
    }

    fn walk(blocks: &[Block], family: Family, steps: usize) -> Vec<String> {
        let next = |previous| next_free(blocks, family, previous, |_| None);
        std::iter::successors(next(None), |&ip| next(Some(ip))).take(steps).map(|ip| ip.to_string()).collect()
    }

    #[test]
    fn the_walk_goes_round_in_list_order_and_skips_network_and_broadcast() {
        let blocks = blocks(&["192.0.2.8/30", "2001:db8::/127", "192.0.2.0/31", "192.0.2.255"]);
        let round = ["192.0.2.9", "192.0.2.10", "192.0.2.0", "192.0.2.1", "192.0.2.255", "192.0.2.9"];
        assert_eq!(walk(&blocks, Family::IPv4, 6), round);
        assert_eq!(walk(&blocks, Family::IPv6, 3), ["2001:db8::", "2001:db8::1", "2001:db8::"]);
    }

    #[test]
    fn the_size_is_what_the_walk_gives() {
        let blocks = blocks(&["192.0.2.8/29", "192.0.2.12-192.0.2.17", "192.0.2.10", "::/0"]);
        let mut given = Vec::new();
        while let Some(ip) = next_free(&blocks, Family::IPv4, None, |ip| given.contains(&ip).then_some(ip)) {
            given.push(ip);
        }
        assert_eq!((Block::size(&blocks, Family::IPv4), given.len()), (9, 9));
        assert_eq!(["192.0.2.8", "192.0.2.9"].map(|ip| blocks[0].gives(ip.parse().unwrap())), [false, true]);
        assert_eq!(Block::size(&blocks, Family::IPv6), u128::MAX);
    }

    fn excluding(blocks: &[Block], holes: &[&str]) -> Result<Vec<Block>, String> {
        Block::exclude(blocks, &holes.iter().map(|hole| hole.to_string()).collect_vec())
    }

    #[test]
    fn any_two_exclusions_take_just_their_own_addresses() {
        let whole = blocks(&["192.0.2.8/29", "192.0.2.14-192.0.2.17", "192.0.2.99"]);
        let ip = |host: u8| IpAddr::from([192, 0, 2, host]);
        let holes = (8..=17).array_combinations().chain((8..=17).map(|host| [host, host])).collect_vec();
        for pair in holes.iter().array_combinations::<2>() {
            let written = pair.map(|&[first, last]| format!("{}-{}", ip(first), ip(last)));
            let left = Block::exclude(&whole, &written).unwrap();
            let is_kept = |host: &u8| pair.iter().all(|[first, last]| !(first..=last).contains(&host));
            let wanted = (9..=17).chain([99]).filter(is_kept).map(ip).collect_vec();
            let given = (0..=255).map(ip).filter(|&ip| left.iter().any(|block| block.gives(ip)));
            assert_eq!(given.collect_vec(), wanted, "{written:?}");
            assert_eq!(Block::size(&left, Family::IPv4), wanted.len() as u128, "{written:?}");
        }
    }

    #[test]
    fn an_exclusion_takes_each_prefix_that_it_touches_and_may_reach_either_end_of_the_space() {
        let mut cut = blocks(&["2001:db8:1::/62"]);
        cut[0].cut_into_prefixes(64).unwrap();
        let left = excluding(&cut, &["2001:db8:1:1::5", "2001:db8:1:2:8000::/65"]).unwrap();
        assert_eq!(walk(&left, Family::IPv6, 3), ["2001:db8:1::", "2001:db8:1:3::", "2001:db8:1::"]);
        assert_eq!(Block::size(&left, Family::IPv6), 2);
        for (everything, family) in [("0.0.0.0/0", Family::IPv4), ("::/0", Family::IPv6)] {
            let left = excluding(&blocks(&["192.0.2.0/24", "2001:db8::/64"]), &[everything]).unwrap();
            assert_eq!((left.len(), Block::size(&left, family)), (1, 0));
        }
    }

    #[test]
    fn a_taken_run_costs_one_step_however_long() {
        let taken: Range = "2001:db8::/65".parse().unwrap();
        let mut steps = 0;
        let free = next_free(&blocks(&["2001:db8::/64"]), Family::IPv6, None, |ip| {
            steps += 1;
            taken.contains(ip).then(|| taken.last())
        });
        assert_eq!((free, steps), (Some("2001:db8:0:0:8000::".parse().unwrap()), 2));
    }

    #[test]
    fn prefixes_are_walked_and_counted_whole() {
        let mut cut = blocks(&["2001:db8:1::/63", "192.0.2.7"]);
        cut.iter_mut().try_for_each(|block| block.cut_into_prefixes(64)).unwrap();
        assert_eq!(walk(&cut, Family::IPv6, 3), ["2001:db8:1::", "2001:db8:1:1::", "2001:db8:1::"]);
        assert_eq!(Family::ALL.map(|family| Block::size(&cut, family)), [1, 2]);
        assert_eq!(
            ["2001:db8:1:1::", "2001:db8:1::1"].map(|ip| cut[0].gives(ip.parse().unwrap())),
            [true, false]
        );
        for part in ["2001:db8::/65", "2001:db8::1-2001:db8:0:1::"] {
            assert!(blocks(&[part])[0].cut_into_prefixes(64).unwrap_err().contains("whole /64"));
        }
    }

    #[test]
    fn a_free_prefix_of_a_48_is_found_in_one_step_more_than_there_are_taken_ones() {
        let mut cut = blocks(&["2001:db8:1::/48"]);
        cut[0].cut_into_prefixes(64).unwrap();
        let mut steps = 0;
        let free = next_free(&cut, Family::IPv6, None, |ip| {
            steps += 1;
            (steps <= 3).then_some(ip)
        });
        assert_eq!((free, steps), (Some("2001:db8:1:3::".parse().unwrap()), 4));
    }

    #[test]
    fn a_full_range_at_the_top_of_the_address_space_ends() {
        let blocks = blocks(&["ffff:ffff:ffff:ffff:ffff:ffff:ffff:fffe/127"]);
        assert_eq!(next_free(&blocks, Family::IPv6, Some(blocks[0].range.last()), Some), None);
    }
}
