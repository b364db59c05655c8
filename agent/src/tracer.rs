//! Traces one address at a time, for as long as its reader keeps asking for more.

use std::{
    mem,
    net::IpAddr,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use mooring_api::inspect::{Trace, TraceQuery};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::datapath::{fastpath::TraceRings, netfilter::TraceLog};

/// A trace ends this long after its reader last asked.
const LEASE: Duration = Duration::from_secs(5);
/// Also how exact the times of nftables' packets are.
const PAUSE: Duration = Duration::from_millis(2);
/// The most packets that wait for the reader.
const BACKLOG: usize = 4096;

#[derive(Default)]
pub(crate) struct Tracer {
    /// What the reconcile is to have the kernel copy.
    pub(crate) wanted: watch::Sender<Option<IpAddr>>,
    session: Mutex<Option<Session>>,
}

struct Session {
    reader: u64,
    address: IpAddr,
    ends: Instant,
    unread: Trace,
}

impl Tracer {
    /// Starts the trace if it is new, and gives what has come since the last call.
    pub(crate) fn poll(self: &Arc<Self>, TraceQuery { reader, address, is_last }: TraceQuery) -> Trace {
        let refusal = |why| Trace { refusal: Some(why), ..Trace::default() };
        let mut slot = self.session.lock();
        let session = match &mut *slot {
            Some(session) if (session.reader, session.address) == (reader, address) => session,
            Some(other) => {
                return refusal(format!(
                    "it is tracing {} for someone else; wait for that to end",
                    other.address
                ));
            }
            None => {
                let sources = match TraceLog::open().and_then(|log| Ok((log, TraceRings::open()?))) {
                    Ok(sources) => sources,
                    Err(error) => return refusal(format!("{error:#}")),
                };
                let tracer = self.clone();
                thread::spawn(move || tracer.collect(sources));
                self.wanted.send_replace(Some(address));
                slot.insert(Session { reader, address, ends: Instant::now(), unread: Trace::default() })
            }
        };
        session.ends = Instant::now() + if is_last { Duration::ZERO } else { LEASE };
        let rest = Trace { is_ready: session.unread.is_ready, ..Trace::default() };
        mem::replace(&mut session.unread, rest)
    }

    /// Takes what a reconcile made of `traced`. A trace that the kernel refuses must not hold up other changes.
    pub(crate) fn confirm(&self, traced: Option<IpAddr>, error: Option<&String>) {
        if let Some(session) = self.session.lock().as_mut().filter(|it| Some(it.address) == traced) {
            session.unread.is_ready = error.is_none();
            if let Some(error) = error {
                session.unread.refusal = Some(error.clone());
                self.wanted.send_replace(None);
            }
        }
    }

    fn collect(&self, (log, mut rings): (TraceLog, TraceRings)) {
        loop {
            thread::sleep(PAUSE);
            // What comes before the kernel is ready may be an earlier trace's.
            let is_ready = self.session.lock().as_ref().is_some_and(|it| it.unread.is_ready);
            let mut new = Trace::default();
            let drained: Result<()> = log.drain(&mut new).and_then(|()| rings.drain(&mut new));
            let mut slot = self.session.lock();
            let Some(Session { unread, .. }) = slot.as_mut().filter(|it| Instant::now() < it.ends) else {
                // The next trace needs the group.
                drop(log);
                *slot = None;
                self.wanted.send_replace(None);
                return;
            };
            unread.refusal = unread.refusal.take().or(drained.err().map(|error| format!("{error:#}")));
            if is_ready {
                let room = BACKLOG - unread.packets.len();
                unread.has_gap |= new.has_gap || new.packets.len() > room;
                new.packets.sort_by_key(|packet| packet.time);
                unread.packets.extend(new.packets.into_iter().take(room));
            }
        }
    }
}
