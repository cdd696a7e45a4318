//! Packs calls into one pipeline, and hands out its replies.

use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use redis::{Cmd, Pipeline, ServerError, Value};
use smallvec::SmallVec;

use crate::store::redis::call::{Call, Script};
use crate::store::redis::connection::Address;
use crate::store::redis::diagnosis;
use crate::store::redis::shared::Shared;
use crate::store::{Cause, StoreError};

/// How often a call is sent again after NOSCRIPT, MOVED or ASK, which all mean that it did not run.
const MAX_DETOURS: u8 = 8;

/// A call on its way to a node.
pub(crate) struct Parcel {
    call: Arc<dyn Call>,
    /// Set once the call has departed, which it does only once.
    resend: Option<Box<(Vec<u8>, Detours)>>,
}

#[derive(Clone, Copy, Default)]
struct Detours {
    count: u8,
    script_misses: u8,
    asking: bool,
}

impl Parcel {
    pub(crate) fn new(call: Arc<dyn Call>) -> Self {
        Self { call, resend: None }
    }

    pub(crate) fn slot(&self) -> u16 {
        self.call.slot()
    }

    pub(crate) fn fail(self, shared: &Shared, error: &StoreError) {
        shared.monitor.count_errors(error.cause(), 1);
        self.call.arrive(Err(error.clone()));
    }
}

/// A call that has departed.
struct Seat {
    call: Arc<dyn Call>,
    script: &'static Script,
    argument: Range<usize>,
    detours: Detours,
}

/// The calls of one pipeline. Its buffers are used again for a later one.
#[derive(Default)]
pub(super) struct Flight {
    seats: Vec<Seat>,
    arguments: Vec<u8>,
    /// How many seats each command has. ASKING has none.
    commands: Vec<usize>,
    scratch: Vec<u8>,
}

impl Flight {
    pub(super) fn len(&self) -> usize {
        self.seats.len()
    }

    pub(super) fn board(&mut self, parcel: Parcel) {
        let Parcel { call, resend } = parcel;
        self.scratch.clear();
        let (argument, detours) = match &resend {
            Some(resend) => (&resend.0, resend.1),
            None if call.depart(&mut self.scratch) => (&self.scratch, Detours::default()),
            None => return,
        };
        let start = self.arguments.len();
        self.arguments.extend_from_slice(argument);
        let argument = start..self.arguments.len();
        self.seats.push(Seat { script: call.script(), call, argument, detours });
    }

    pub(super) fn pack(&mut self, multi_key: bool) -> Pipeline {
        if multi_key {
            self.seats.sort_by_key(|seat| ptr::from_ref(seat.script));
        }
        let mut pipeline = Pipeline::with_capacity(if multi_key { 1 } else { self.seats.len() });
        let mut loaded = SmallVec::<[*const Script; 4]>::new();
        for seats in self.seats.chunk_by(|a, b| multi_key && ptr::eq(a.script, b.script)) {
            let script = seats[0].script;
            if seats[0].detours.asking {
                pipeline.cmd("ASKING");
                self.commands.push(0);
            }
            // One EVAL loads the script for the calls behind it, unless a proxy spreads them out.
            let send_source = match seats.iter().map(|seat| seat.detours.script_misses).max() {
                None | Some(0) => false,
                Some(1) => !loaded.contains(&ptr::from_ref(script)),
                Some(_) => true,
            };
            if send_source {
                loaded.push(script);
            }
            pipeline.add_command(command(script, send_source, seats, &self.arguments));
            self.commands.push(seats.len());
        }
        pipeline
    }

    /// Hands out `replies`. Returns whether an error among them casts doubt on the whole node.
    pub(super) fn land(&mut self, shared: &Arc<Shared>, from: &Address, replies: &[Value]) -> bool {
        let mut landing = Landing { shared, from, arguments: &self.arguments, suspect: false };
        // Counted first, so that whoever gets a reply finds it in the numbers.
        let answers = || {
            let replies = replies.iter().chain(std::iter::repeat(&Value::Nil));
            self.commands.iter().zip(replies).flat_map(|(&seats, reply)| split(reply, seats))
        };
        let answered = answers().filter(|answer| matches!(answer, Value::BulkString(_))).count();
        shared.monitor.count_replies(answered);
        for (seat, answer) in self.seats.drain(..).zip(answers()) {
            match answer {
                Value::BulkString(reply) => seat.call.arrive(Ok(reply)),
                Value::ServerError(error) => landing.turned_down(seat, error),
                _ => landing
                    .fail(seat, &diagnosis::of_text(from, "its reply has an unexpected form")),
            }
        }
        let suspect = landing.suspect;
        self.arguments.clear();
        self.commands.clear();
        suspect
    }

    pub(super) fn fail(self, shared: &Shared, error: &StoreError) {
        shared.monitor.count_errors(error.cause(), self.seats.len());
        self.seats.into_iter().for_each(|seat| seat.call.arrive(Err(error.clone())));
    }
}

fn command(script: &Script, send_source: bool, seats: &[Seat], arguments: &[u8]) -> Cmd {
    let (name, script) =
        if send_source { ("EVAL", &*script.source) } else { ("EVALSHA", &*script.sha) };
    let bytes: usize =
        seats.iter().map(|seat| seat.call.record().len() + seat.argument.len()).sum();
    let mut command = Cmd::with_capacity(3 + 2 * seats.len(), 16 + script.len() + bytes);
    command.arg(name).arg(script).arg(seats.len());
    for seat in seats {
        command.arg(seat.call.record());
    }
    for seat in seats {
        command.arg(&arguments[seat.argument.clone()]);
    }
    command
}

/// One answer for each of a command's seats. An error is the answer for all of them.
fn split(reply: &Value, seats: usize) -> impl Iterator<Item = &Value> {
    let answers = match reply {
        Value::Array(answers) if answers.len() == seats => answers,
        Value::ServerError(_) => slice::from_ref(reply),
        _ if seats == 1 => slice::from_ref(reply),
        _ => slice::from_ref(&Value::Nil),
    };
    answers.iter().cycle().take(seats)
}

/// Deals with the calls that got no proper reply.
struct Landing<'a> {
    shared: &'a Arc<Shared>,
    from: &'a Address,
    arguments: &'a [u8],
    suspect: bool,
}

impl Landing<'_> {
    fn turned_down(&mut self, mut seat: Seat, error: &ServerError) {
        let target = match error.code() {
            "NOSCRIPT" => {
                seat.detours.script_misses += 1;
                Some(self.from.clone())
            }
            code @ ("MOVED" | "ASK") if self.shared.topology.is_cluster() => {
                seat.detours.asking = code == "ASK";
                if code == "MOVED" {
                    self.shared.doubt.notify_one();
                }
                error.details().and_then(|details| redirect_target(details, self.from))
            }
            _ => return self.fail(seat, &diagnosis::of_reply(self.from, error)),
        };
        seat.detours.count += 1;
        match target.filter(|_| seat.detours.count <= MAX_DETOURS) {
            Some(target) => {
                let resend = Box::new((self.arguments[seat.argument].to_vec(), seat.detours));
                self.shared.redirect(Parcel { call: seat.call, resend: Some(resend) }, &target);
            }
            None => {
                let detail = format!("Redis at {} keeps answering {}", self.from, error.code());
                self.fail(seat, &StoreError::not_run(Cause::Unavailable, detail));
            }
        }
    }

    fn fail(&mut self, seat: Seat, error: &StoreError) {
        self.suspect |= error.cause() != Cause::BadRecord;
        Parcel::new(seat.call).fail(self.shared, error);
    }
}

/// Reads `3999 10.0.0.2:6379`. Without a host, it is the one that answered.
pub(in crate::store::redis) fn redirect_target(details: &str, from: &Address) -> Option<Address> {
    let (host, port) = details.split_once(' ')?.1.rsplit_once(':')?;
    Some(from.neighbour(host, port.parse().ok()?))
}
