//! Seeded random histories, against the rules written as plainly as possible.

use std::task::Poll;

use tokio::task::unconstrained;
use tokio_test::task;
use tower_bulkhead::{Compartment, Reason};

use crate::support::sized;

const ANY: usize = usize::MAX;
/// Key, floor and ceiling: two named compartments, three tenants, and calls without a key.
const COMPARTMENTS: [(Option<&str>, usize, usize); 6] = [
    (Some("gold"), 2, 5),
    (Some("silver"), 1, ANY),
    (Some("a"), 0, 2),
    (Some("b"), 0, 2),
    (Some("c"), 0, 2),
    (None, 0, ANY),
];
const FLOORS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Waiting,
    Running,
    Refused(Reason),
    Gone,
}

#[derive(Default)]
struct Model {
    total: usize,
    max_queued: usize,
    /// Compartment, weight and state, in order of arrival.
    calls: Vec<(usize, usize, State)>,
    /// The compartments in turn, and whether each waits for its floor.
    turns: Vec<(usize, bool)>,
    /// The compartments, by when their lines last changed in length.
    changes: Vec<usize>,
}

impl Model {
    fn held(&self, part: usize) -> usize {
        self.calls
            .iter()
            .filter(|call| call.0 == part && call.2 == State::Running)
            .map(|call| call.1)
            .sum()
    }

    fn line(&self, part: usize) -> Vec<usize> {
        (0..self.calls.len())
            .filter(|&call| self.calls[call].0 == part && self.calls[call].2 == State::Waiting)
            .collect()
    }

    fn queued(&self) -> usize {
        self.calls.iter().filter(|call| call.2 == State::Waiting).count()
    }

    /// Whether the call is within its floor, or `None` if it is over its ceiling.
    fn in_floor(&self, part: usize, weight: usize) -> Option<bool> {
        let (_, floor, ceiling) = COMPARTMENTS[part];
        (self.held(part) + weight <= ceiling).then(|| self.held(part) + weight <= floor)
    }

    fn fits(&self, part: usize, weight: usize) -> bool {
        let after = |other: usize| self.held(other) + if other == part { weight } else { 0 };
        let held: usize = (0..6).map(after).sum();
        let held_or_reserved: usize =
            (0..6).map(|other| after(other).max(COMPARTMENTS[other].1)).sum();
        (if self.in_floor(part, weight) == Some(true) { held } else { held_or_reserved })
            <= self.total
    }

    fn shortage(&self, part: usize, weight: usize) -> State {
        State::Refused(if self.in_floor(part, weight).is_some() {
            Reason::Full
        } else {
            Reason::CompartmentFull
        })
    }

    fn set(&mut self, call: usize, state: State) {
        if state == State::Waiting || self.calls[call].2 == State::Waiting {
            self.changes.push(self.calls[call].0);
        }
        self.calls[call].2 = state;
    }

    fn arrive(&mut self, part: usize, weight: usize) {
        let (_, floor, ceiling) = COMPARTMENTS[part];
        let first_in_turn = self.line(part).is_empty()
            && self
                .in_floor(part, weight)
                .is_some_and(|mine| self.turns.iter().all(|&(_, theirs)| mine && !theirs));
        let state = if first_in_turn && self.fits(part, weight) {
            State::Running
        } else if self.total > 0 && weight > ceiling.min(floor + self.total - FLOORS) {
            State::Refused(Reason::TooHeavy)
        } else if self.queued() < self.max_queued || self.push_out_for(part) {
            State::Waiting
        } else {
            self.shortage(part, weight)
        };
        self.calls.push((part, weight, State::Gone));
        self.set(self.calls.len() - 1, state);
        self.update(part);
        self.serve();
    }

    fn push_out_for(&mut self, part: usize) -> bool {
        let changed = |other: usize| self.changes.iter().rposition(|&known| known == other);
        let longest = (0..6).max_by_key(|&other| (self.line(other).len(), changed(other))).unwrap();
        let line = self.line(longest);
        let gives_way =
            (line.len(), self.held(longest)) > (self.line(part).len() + 1, self.held(part));
        if let Some(&newest) = line.last().filter(|_| gives_way) {
            self.set(newest, self.shortage(longest, self.calls[newest].1));
            self.update(longest);
        }
        gives_way
    }

    fn end(&mut self, call: usize) {
        self.set(call, State::Gone);
        self.update(self.calls[call].0);
        self.serve();
    }

    fn update(&mut self, part: usize) {
        let next = self.line(part).first().map(|&call| (call, self.calls[call].1));
        let in_floor = next.and_then(|(_, weight)| self.in_floor(part, weight));
        if let Some((call, _)) =
            next.filter(|&(_, weight)| in_floor == Some(true) && self.fits(part, weight))
        {
            self.set(call, State::Running);
            return self.update(part);
        }
        self.turns.retain(|&turn| turn.0 != part || Some(turn.1) == in_floor);
        self.turns.extend(
            in_floor.map(|in_floor| (part, in_floor)).filter(|turn| !self.turns.contains(turn)),
        );
    }

    fn serve(&mut self) {
        while let Some(&(part, _)) = self.turns.iter().find(|turn| turn.1).or(self.turns.first()) {
            let call = self.line(part)[0];
            if !self.fits(part, self.calls[call].1) {
                return;
            }
            self.set(call, State::Running);
            self.turns.retain(|turn| turn.0 != part);
            self.update(part);
        }
    }
}

fn check(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut model = Model { total: 7, max_queued: random.usize(..10), ..Model::default() };
    let bulkhead = (sized(model.total).max_queued(model.max_queued).max_per_key(2))
        .compartment("gold", Compartment::new().floor(2).ceiling(5))
        .compartment("silver", Compartment::new().floor(1))
        .build()
        .unwrap();
    let mut calls = Vec::new();

    for step in 0..150 {
        let live: Vec<_> = (0..calls.len())
            .filter(|&call| matches!(model.calls[call].2, State::Waiting | State::Running))
            .collect();
        match (random.u8(..20), random.choice(live)) {
            (0, _) => {
                model.total = random.choice([0, 6, 7, 10]).unwrap();
                model.serve();
                bulkhead.resize(model.total).unwrap();
            }
            (1..9, Some(call)) => {
                model.end(call);
                calls[call] = (None, None, State::Gone);
            }
            _ => {
                let (part, weight) = (random.usize(..6), random.choice([1, 1, 1, 2, 3]).unwrap());
                // While paused, a call that can never fit waits. Leave that to its own test.
                let weight = if model.total == 0 { weight.min(2) } else { weight };
                model.arrive(part, weight);
                let claim = bulkhead.claim().weight(weight);
                let claim =
                    if let Some(key) = COMPARTMENTS[part].0 { claim.key(key) } else { claim };
                let call = task::spawn(unconstrained(claim.acquire()));
                calls.push((Some(call), None, State::Gone));
            }
        }

        // Newest first, because a call arrives only when it is first polled.
        for (index, (future, permit, state)) in calls.iter_mut().enumerate().rev() {
            // A waiting call is polled only if it was woken, so a lost wake-up is a difference.
            if let Some(future) = future.as_mut().filter(|future| {
                *state == State::Gone || *state == State::Waiting && future.is_woken()
            }) {
                (*state, *permit) = match future.poll() {
                    Poll::Pending => (State::Waiting, None),
                    Poll::Ready(Ok(permit)) => (State::Running, Some(permit)),
                    Poll::Ready(Err(refusal)) => (State::Refused(refusal.reason()), None),
                };
            }
            assert_eq!(*state, model.calls[index].2, "seed {seed}, step {step}, call {index}");
        }
        let snapshot = bulkhead.snapshot();
        let keys = (0..5).filter(|&part| model.held(part) + model.line(part).len() > 0).count();
        assert_eq!(
            (snapshot.in_use(), snapshot.queued(), snapshot.active_keys()),
            ((0..6).map(|part| model.held(part)).sum(), model.queued(), keys),
            "seed {seed}, step {step}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn compartments_agree_with_a_simple_model() {
    (0..300).for_each(check);
}
