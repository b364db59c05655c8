//! Tables that rule out a costly lookup with one load. A hint may be set needlessly, but must never be missing.

use crate::{Address, Seconds, Shared};

const SIZE: usize = 1 << u16::BITS;

#[repr(C)]
pub struct Hints {
    /// By [`Address::hint`]: set if a public address or a backend has that hint.
    pub ours: [Shared<u8>; SIZE],
    /// By [`Address::block`]: set if a hairpin CIDR reaches into that block.
    pub hairpin: [Shared<u8>; 2 * SIZE],
    /// By [`Address::block`]: set unless all of that block goes by a default route with one next hop.
    pub routed_apart: [Shared<u8>; 2 * SIZE],
    /// Until when the agent vouches for `routed_apart`.
    pub routes_shared_until: Shared<Seconds>,
}

impl Hints {
    #[inline(always)]
    pub fn may_be_ours(&self, address: &Address) -> bool {
        self.ours[usize::from(address.hint())].get() != 0
    }

    #[inline(always)]
    pub fn may_be_hairpin(&self, peer: &Address) -> bool {
        may_be_set(&self.hairpin, peer)
    }

    /// Whether all flows from one source to all peers like this one take the same route.
    #[inline(always)]
    pub fn shares_route(&self, peer: &Address, now: Seconds) -> bool {
        !may_be_set(&self.routed_apart, peer) && now < self.routes_shared_until.get()
    }

    /// The blocks that hold some part of this prefix.
    pub fn blocks(prefix: Address, bits: u32) -> impl Iterator<Item = usize> {
        const GLOBAL: u128 = 0x2000 << 112;
        let number = u128::from_be_bytes(bytemuck::cast(prefix));
        let mask = !u128::MAX.checked_shr(bits).unwrap_or(0);
        let (first, block_bits) = match prefix.is_v4() {
            true => (number, u32::from(Address::V4_OFFSET) + 16),
            false if GLOBAL & mask == number => (GLOBAL, 48),
            false => (number, 48),
        };
        // Any 65,536 blocks in a row have every index between them.
        let count = 1 << block_bits.saturating_sub(bits).min(u16::BITS);
        (0..count).filter_map(move |block: u128| {
            bytemuck::cast::<_, Address>((first + (block << (128 - block_bits))).to_be_bytes()).block()
        })
    }
}

#[inline(always)]
fn may_be_set(hints: &[Shared<u8>; 2 * SIZE], peer: &Address) -> bool {
    // The compiler would drop the bounds check, which the verifier of Linux 6.12 needs after a byte swap.
    peer.block().and_then(|block| hints.get(core::hint::black_box(block))).is_none_or(|hint| hint.get() != 0)
}

impl Address {
    /// A hash that is cheap enough for every packet of the node.
    #[inline(always)]
    pub fn hint(&self) -> u16 {
        let [a, b, c, d] = self.0;
        let folded = a.wrapping_add(b.wrapping_mul(3)).wrapping_add(c.wrapping_mul(5)) ^ d;
        (u64::from(folded).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as u16
    }

    /// What stands for a routed address among the hints. It is the same throughout any prefix.
    #[inline(always)]
    pub fn site(&self) -> Self {
        if self.is_v4() { *self } else { Self([self.0[0], self.0[1] & 0xffff_0000_u32.to_be(), 0, 0]) }
    }

    /// The index of its /16, or of its /48. IPv6 addresses outside `2000::/3` have none.
    #[inline(always)]
    fn block(&self) -> Option<usize> {
        let [a, b, _, d] = self.0.map(u32::from_be);
        if self.is_v4() {
            return Some((d >> 16) as usize);
        }
        (a >> 29 == 1).then_some(SIZE + usize::from(((a >> 16) ^ a ^ (b >> 16)) as u16))
    }
}

#[cfg(test)]
mod tests {
    use core::net::IpAddr;

    use super::*;

    #[test]
    fn the_blocks_of_a_prefix_hold_all_its_addresses_and_few_others() {
        let address = |text: &str| Address::from(text.parse::<IpAddr>().unwrap());
        for (prefix, bits, member, count) in [
            ("203.0.113.0", 96 + 24, "203.0.113.9", 1),
            ("10.16.0.0", 96 + 12, "10.31.255.255", 16),
            ("0.0.0.0", 96, "255.0.0.1", SIZE),
            ("2001:db8:1::", 64, "2001:db8:1::ffff", 1),
            ("2001:db8:100::", 40, "2001:db8:1ff:1::1", 256),
            ("2a00::", 12, "2a0f:1:2::", SIZE),
            ("::", 0, "2001:db8::1", SIZE),
        ] {
            let blocks = || Hints::blocks(address(prefix), bits);
            assert!(blocks().any(|block| Some(block) == address(member).block()), "{prefix}");
            assert_eq!(blocks().count(), count, "{prefix}");
        }
        assert_eq!((Hints::blocks(address("fd00::"), 8).count(), address("fd00::1").block()), (0, None));
    }
}
