//! Who waits, in what order, and whose turn it is. Every change takes constant time.

use std::{task::Waker, time::Duration};

use slab::Slab;
use tokio::time::Instant;

use super::{
    ledger::{CompartmentId, Source},
    list::{Links, List},
};
use crate::Reason;

/// Names a waiter, from its arrival until it has collected its answer or left.
pub(crate) type Ticket = usize;

pub(super) struct Waiter {
    pub(super) compartment: CompartmentId,
    pub(super) weight: usize,
    pub(super) since: Instant,
    pub(super) waker: Option<Waker>,
    /// `None` for as long as it is in its compartment's line.
    pub(super) answer: Option<Result<(), Reason>>,
}

#[derive(Clone, Copy, Default)]
struct Line {
    waiters: List,
    /// What the compartment is waiting its turn for. Nothing, if it is held back by its own ceiling.
    awaits: Option<Source>,
}

#[derive(Default)]
pub(super) struct Queue {
    pub(super) waiters: Slab<Waiter>,
    len: usize,
    /// Each compartment's waiters, oldest first.
    lines: Vec<Line>,
    line_links: Links,
    /// The compartments in turn, for each [`Source`].
    turns: [List; 2],
    turn_links: Links,
    /// The compartments with one waiter, with two, and so on up to the longest line.
    by_length: Vec<List>,
    length_links: Links,
}

impl Queue {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn len_of(&self, id: CompartmentId) -> usize {
        self.lines.get(id).map_or(0, |line| line.waiters.len())
    }

    pub(super) fn push(&mut self, id: CompartmentId, weight: usize, since: Instant) -> Ticket {
        let ticket = self.waiters.insert(Waiter {
            compartment: id,
            weight,
            since,
            waker: None,
            answer: None,
        });
        if self.lines.len() <= id {
            self.lines.resize(id + 1, Line::default());
        }
        let before = self.len_of(id);
        self.line_links.push(&mut self.lines[id].waiters, ticket);
        self.len += 1;
        self.rank(id, before);
        ticket
    }

    /// Takes a waiter out of its line. Its ticket stays valid.
    pub(super) fn unlink(&mut self, ticket: Ticket) {
        let id = self.waiters[ticket].compartment;
        let before = self.len_of(id);
        self.line_links.remove(&mut self.lines[id].waiters, ticket);
        self.len -= 1;
        self.rank(id, before);
    }

    fn rank(&mut self, id: CompartmentId, length_before: usize) {
        if let Some(index) = length_before.checked_sub(1) {
            self.length_links.remove(&mut self.by_length[index], id);
        }
        if let Some(index) = self.len_of(id).checked_sub(1) {
            if index == self.by_length.len() {
                self.by_length.push(List::default());
            }
            self.length_links.push(&mut self.by_length[index], id);
        }
        self.by_length.pop_if(|longest| longest.len() == 0);
    }

    /// The newest waiter of the longest line.
    pub(super) fn last_of_longest(&self) -> Option<Ticket> {
        self.lines[self.by_length.last()?.last()?].waiters.last()
    }

    /// The waiter that a compartment serves next.
    pub(super) fn next_of(
        &self,
        id: CompartmentId,
        newest_first_after: Option<Duration>,
    ) -> Option<Ticket> {
        let line = &self.lines.get(id)?.waiters;
        let (first, last) = (line.first()?, line.last()?);
        let oldest = &self.waiters[first];
        let overtaken = newest_first_after.is_some_and(|limit| {
            oldest.weight <= self.waiters[last].weight && oldest.since.elapsed() >= limit
        });
        Some(if overtaken { last } else { first })
    }

    /// The compartment whose turn it is. A floor is owed before anything is lent.
    pub(super) fn turn(&self) -> Option<(CompartmentId, Source)> {
        [Source::Floor, Source::Shared]
            .into_iter()
            .find_map(|source| Some((self.turns[source as usize].first()?, source)))
    }

    /// Whether a call from this source would be taking somebody's turn.
    pub(super) fn is_contested(&self, source: Source) -> bool {
        self.turn().is_some_and(|(_, awaited)| awaited == Source::Floor || source == Source::Shared)
    }

    /// Puts a compartment last in turn for a source, unless it is waiting for that one already.
    pub(super) fn set_awaited(&mut self, id: CompartmentId, source: Option<Source>) {
        let Some(line) = self.lines.get_mut(id).filter(|line| line.awaits != source) else {
            return;
        };
        if let Some(before) = std::mem::replace(&mut line.awaits, source) {
            self.turn_links.remove(&mut self.turns[before as usize], id);
        }
        if let Some(source) = source {
            self.turn_links.push(&mut self.turns[source as usize], id);
        }
    }
}
