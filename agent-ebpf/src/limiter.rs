//! An address's rate limits, as token buckets that all CPUs share.

use bytemuck::{Pod, Zeroable};

use crate::{Direction, Shared};

const SECOND: u64 = 1_000_000_000;

/// What packets use, or how much of it an address may use in a second. As a limit, zero is none.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Amounts {
    pub bytes: u64,
    pub packets: u64,
    pub flows: u64,
}

/// A [`Limiter`] as the agent writes it, with full buckets.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct NewLimiter {
    pub rates: Amounts,
    buckets: [[u64; 3]; 2],
}

impl From<Amounts> for NewLimiter {
    fn from(rates: Amounts) -> Self {
        Self { rates, ..Self::zeroed() }
    }
}

#[repr(C)]
pub struct Limiter {
    rates: Amounts,
    inbound: [TokenBucket; 3],
    outbound: [TokenBucket; 3],
}

const _: () = assert!(size_of::<Limiter>() == size_of::<NewLimiter>());

impl Limiter {
    /// Takes `used` from all its buckets, or else from none. `now` is in nanoseconds.
    #[inline(always)]
    pub fn allows(&self, direction: Direction, used: Amounts, now: u64) -> bool {
        let [bytes, packets, flows] = if direction == Direction::In { &self.inbound } else { &self.outbound };
        let costs = [
            (bytes, cost(used.bytes, self.rates.bytes)),
            (packets, cost(used.packets, self.rates.packets)),
            (flows, cost(used.flows, self.rates.flows)),
        ];
        let is_allowed = costs.iter().all(|&(bucket, cost)| cost == 0 || !bucket.is_empty(now));
        if is_allowed {
            costs.iter().for_each(|&(bucket, cost)| bucket.take(cost, now));
        }
        is_allowed
    }
}

/// The time in which a bucket gains `amount`.
#[inline(always)]
fn cost(amount: u64, per_second: u64) -> u64 {
    (amount * SECOND).checked_div(per_second).unwrap_or(0)
}

/// The time from which it has tokens again. It saves up those of one second, as nftables' `limit` does.
/// One packet may overdraw it, so that an offloaded burst passes even the lowest limit.
#[repr(transparent)]
struct TokenBucket(Shared<u64>);

impl TokenBucket {
    #[inline(always)]
    fn is_empty(&self, now: u64) -> bool {
        self.0.get() >= now
    }

    #[inline(always)]
    fn take(&self, cost: u64, now: u64) {
        if cost == 0 {
            return;
        }
        let (last, full) = (self.0.get(), now.saturating_sub(SECOND));
        if last < full {
            // If this fails, another CPU has done it.
            self.0.compare_and_swap(last, full);
        }
        self.0.add(cost.cast_signed());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a thousand offers a second pass in ten seconds, after a long quiet.
    fn passed(rates: Amounts, used: Amounts) -> usize {
        // SAFETY: the two have one layout, and any bytes are a valid `Limiter`.
        let limiter: Limiter = unsafe { core::mem::transmute(NewLimiter::from(rates)) };
        let times = (0..10_000).map(|tick| 3600 * SECOND + tick * SECOND / 1000);
        let count = times.filter(|&now| limiter.allows(Direction::Out, used, now)).count();
        assert!(
            limiter.allows(Direction::In, used, 3610 * SECOND),
            "the other direction has its own buckets"
        );
        count
    }

    #[test]
    fn the_tightest_limit_holds_after_one_seconds_burst() {
        let packet = Amounts { bytes: 1000, packets: 1, flows: 0 };
        assert_eq!(passed(Amounts::default(), packet), 10_000);
        assert_eq!(passed(Amounts { bytes: 100_000, packets: 500, flows: 1 }, packet), 1100);
        assert_eq!(passed(Amounts { bytes: 100_000, packets: 20, flows: 1 }, packet), 220);
        assert_eq!(
            passed(Amounts { bytes: 1, packets: 1, flows: 5 }, Amounts { flows: 1, ..Amounts::default() }),
            55
        );
    }

    #[test]
    fn a_burst_larger_than_the_bucket_passes_and_is_paid_for() {
        let burst = Amounts { bytes: 60_000, packets: 40, flows: 0 };
        assert_eq!(passed(Amounts { bytes: 10_000, ..Amounts::default() }, burst), 2);
    }
}
