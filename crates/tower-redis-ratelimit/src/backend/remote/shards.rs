//! A key's lanes: usually one, or one for each shard of its quota.

use std::sync::Arc;

use smallvec::SmallVec;

use super::lane::Lane;
use super::pending::{Answer, Pending};
use crate::backend::table::Value;
use crate::backend::verdict::{Ask, Ruling, Verdict};
use crate::backend::{Change, Settlement};
use crate::record::Op;
use crate::usage::{Standing, Usage};
use crate::{Algorithm, Cause, Quota, StoreError};

#[derive(Clone)]
pub(super) struct Shards {
    lanes: SmallVec<[Arc<Lane>; 1]>,
    /// The lane that the next request tries first.
    next: usize,
}

impl Value for Shards {
    fn is_held(&self, now: u64) -> bool {
        self.lanes.iter().any(|lane| lane.is_held(now))
    }
}

impl Shards {
    pub(super) fn new(lanes: impl Iterator<Item = Arc<Lane>>) -> Self {
        let lanes: SmallVec<_> = lanes.collect();
        Self { next: fastrand::usize(..lanes.len()), lanes }
    }

    pub(super) fn lanes(&self) -> &[Arc<Lane>] {
        &self.lanes
    }

    #[inline]
    pub(super) fn take(
        &mut self,
        ask: Ask<'_>,
        now: u64,
        verdict: &mut Verdict,
    ) -> Option<Pending> {
        let [lane] = &self.lanes[..] else {
            self.next = (self.next + 1) % self.lanes.len();
            return Round { at: self.next, tried: 0, refusal: None }.go(self, ask, now, verdict);
        };
        lane.take(ask, now, verdict).map(|ticket| Pending { ticket, round: None })
    }

    /// Applies the failure policy to a request that shard `index` did not answer.
    pub(super) fn fall_back(&self, index: usize, ask: Ask<'_>, now: u64, cause: Cause) -> Verdict {
        self.lanes[index].fall_back(
            Ask { quotas: &self.quotas(index, ask.quotas), ..ask },
            now,
            cause,
        )
    }

    /// A refund goes where the charge went. A debt is spread, so that every shard feels it.
    pub(super) fn settle(&self, settlement: Settlement<'_>, now: u64) {
        let Settlement { booking, quotas, usage, change } = settlement;
        let (count, own) = (self.in_use(quotas), booking.shard as usize);
        match change {
            Change::Less(amount) => {
                // Of one shard's level, only the charge itself is certain.
                let level = |usage: &Usage| Usage {
                    used: if self.lanes.len() > 1 { amount } else { usage.used },
                    ..*usage
                };
                let usage: SmallVec<[Usage; 2]> = usage.iter().map(level).collect();
                self.lanes[own].refund(&self.quotas(own, quotas), booking, &usage, amount, now);
            }
            Change::More(whole) => {
                for (index, lane) in self.lanes[..count].iter().enumerate() {
                    let amount = part(whole, (index + count - own % count) % count, count);
                    if amount > 0 {
                        lane.add_debt(&self.quotas(index, quotas), booking.place, amount, now);
                    }
                }
            }
        }
    }

    /// Queues an operation on every shard.
    pub(super) fn run(
        &self,
        quotas: &[Quota],
        op: Op,
        now: u64,
    ) -> Result<Vec<Answer<Standing>>, StoreError> {
        let run = |(index, lane): (usize, &Arc<Lane>)| {
            let op = match op {
                Op::Raise { used } => Op::Raise { used: part(used, index, self.in_use(quotas)) },
                op => op,
            };
            lane.run(&self.quotas(index, quotas), op, now)
        };
        self.lanes.iter().enumerate().map(run).collect()
    }

    /// A shard's part of each quota.
    fn quotas(&self, index: usize, whole: &[Quota]) -> SmallVec<[Quota; 2]> {
        let count = self.in_use(whole);
        let part = |whole| part(whole, index, count);
        whole
            .iter()
            .map(|quota| Quota { limit: part(quota.limit), burst: part(quota.burst), ..*quota })
            .collect()
    }

    /// How many shards share these quotas. Ones that are chosen for a request can be too small for
    /// all, and each shard that takes part needs some of every rate and every burst.
    fn in_use(&self, quotas: &[Quota]) -> usize {
        let sizes = quotas.iter().map(|quota| quota.limit.min(quota.burst));
        sizes.fold(self.lanes.len() as u64, u64::min).max(1) as usize
    }
}

/// Part `index` of `count`, and nothing past those. The parts add up to the whole.
fn part(whole: u64, index: usize, count: usize) -> u64 {
    if index >= count {
        return 0;
    }
    whole / count as u64 + u64::from((index as u64) < whole % count as u64)
}

/// The standing of a key, from that of its shards.
pub(super) fn sum(
    algorithm: Algorithm,
    quotas: &[Quota],
    shards: impl IntoIterator<Item = Standing>,
) -> Standing {
    let usage =
        quotas.iter().map(|quota| Usage::unused(*quota, algorithm.capacity(quota))).collect();
    shards.into_iter().fold(Standing { usage, blocked_for: 0 }, |mut sum, shard| {
        sum.usage.iter_mut().zip(&shard.usage).for_each(|(sum, part)| sum.add_shard(part));
        Standing { blocked_for: sum.blocked_for.max(shard.blocked_for), ..sum }
    })
}

/// One request's way round the shards. It is refused only when all of them have refused it.
pub(super) struct Round {
    pub(super) at: usize,
    tried: usize,
    /// The most hopeful refusal so far.
    refusal: Option<Verdict>,
}

impl Round {
    #[inline(never)]
    fn go(
        mut self,
        shards: &Shards,
        ask: Ask<'_>,
        now: u64,
        verdict: &mut Verdict,
    ) -> Option<Pending> {
        loop {
            let (lane, quotas) = (&shards.lanes[self.at], shards.quotas(self.at, ask.quotas));
            if let Some(ticket) = lane.take(Ask { quotas: &quotas, ..ask }, now, verdict) {
                return Some(Pending { ticket, round: Some(Box::new((self, shards.clone()))) });
            }
            if self.hear(shards, ask, now, verdict) {
                return None;
            }
        }
    }

    /// Goes on after the verdict of the shard that had to be waited for.
    pub(super) fn resume(
        mut self,
        shards: &Shards,
        ask: Ask<'_>,
        now: u64,
        verdict: &mut Verdict,
    ) -> Option<Pending> {
        if self.hear(shards, ask, now, verdict) { None } else { self.go(shards, ask, now, verdict) }
    }

    /// Turns one shard's verdict into the key's, or into a fresh one if there are more shards to
    /// try. Says whether the round is over.
    fn hear(&mut self, shards: &Shards, ask: Ask<'_>, now: u64, verdict: &mut Verdict) -> bool {
        if let Ruling::Admit(booking) = &mut verdict.ruling {
            booking.shard = self.at as u32;
        } else {
            // A shard that could not be asked may have had room, so its 503 beats any 429.
            let hope = |verdict: &Verdict| match verdict.ruling {
                Ruling::Refuse(retry) => retry.unwrap_or(u64::MAX),
                _ => 0,
            };
            if let Some(earlier) = self.refusal.take_if(|earlier| hope(earlier) <= hope(verdict)) {
                *verdict = earlier;
            }
            self.tried += 1;
            if self.tried < shards.lanes.len() {
                (self.at, self.refusal) =
                    ((self.at + 1) % shards.lanes.len(), Some(std::mem::take(verdict)));
                return false;
            }
        }
        let known = shards.lanes.iter().enumerate().filter_map(|(index, lane)| {
            Some(Standing {
                usage: lane.usage(&shards.quotas(index, ask.quotas), now)?,
                blocked_for: 0,
            })
        });
        verdict.usage = sum(shards.lanes[0].shared.algorithm, ask.quotas, known).usage;
        true
    }
}
