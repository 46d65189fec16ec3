//! One execution: its possible next steps, and the invariants after each.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use tokio::runtime::Runtime;

use super::{
    DEFERRED_DECISIONS, Decisions, Scenario, defer_decision,
    store::{self, MockStore},
};
use crate::{
    LockError, LockGuard, Locker,
    key_encoding::{Digest, Key},
    protocol::EXCLUSIVE,
    shared_table::{Shard, SharedTable, clock::Clock},
    store::StoreProfile,
    table::Decision,
    time::Time,
};

const KEY: &str = "key";
const WAIT: Duration = Duration::from_millis(10);
/// A shard's time never moves back, so setting it this far ahead stops its clock.
pub(super) const FIXED_TIME: Duration = Duration::from_nanos(1 << 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    LongWait,
    ShortWait,
    ZeroWait,
    /// May be dropped at any moment of its wait.
    Cancelled,
}

/// A kind of request, and its limit.
pub(super) type RequestSpec = (Kind, u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Enqueue(usize),
    Poll(usize),
    Cancel(usize),
    Release(usize),
    Deliver(usize),
    ExpireTimers,
    Revoke,
    Store(store::Step),
}

enum Phase {
    NotStarted,
    Waiting(Pin<Box<dyn Future<Output = Result<LockGuard, LockError>> + Send>>),
    /// With the future of `lost`, until that has resolved.
    Holding(LockGuard, Option<Pin<Box<dyn Future<Output = ()>>>>),
    Finished,
}

struct Request {
    phase: Phase,
    woken: Arc<WakeFlag>,
    /// Whether the timers had expired, at each poll. With the table, this determines a future's state.
    polls: Vec<bool>,
}

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

pub(super) struct Execution<'a> {
    scenario: Scenario<'a>,
    runtime: &'a Runtime,
    locker: Locker,
    key: Digest,
    store: Option<MockStore>,
    requests: Vec<Request>,
    undelivered: Decisions,
    delivered: Vec<Decision>,
    arrivals: Vec<usize>,
    are_timers_expired: bool,
    is_revoked: bool,
    last_token: i64,
}

impl<'a> Execution<'a> {
    pub fn new(scenario: Scenario<'a>, runtime: &'a Runtime) -> Self {
        let key = Key::from_parts(KEY).compute_digest();
        let mut table = SharedTable::new(scenario.has_store.into(), defer_decision);
        table.clock = Clock::from_tokio();
        let table = Arc::new(table);
        *table.get_shard(key).shard.lock() = Shard::new(scenario.has_store, 0);
        table.update_key(key, Time::ZERO + FIXED_TIME, |_| ());
        let profile = StoreProfile::new("mock");
        let request =
            |_| Request { phase: Phase::NotStarted, woken: Arc::default(), polls: Vec::new() };
        Self {
            scenario,
            runtime,
            key,
            store: scenario.has_store.then(|| MockStore::new(table.clone(), key)),
            locker: Locker::builder().build_locker(String::new(), table, Vec::new(), profile),
            requests: scenario.specs.iter().map(request).collect(),
            undelivered: Vec::new(),
            delivered: Vec::new(),
            arrivals: Vec::new(),
            are_timers_expired: false,
            is_revoked: false,
            last_token: 0,
        }
    }

    /// The possible next steps. Once none is required, only a holder may block a waiter.
    pub fn list_steps(&self) -> Vec<Step> {
        let mut required: Vec<_> = (0..self.undelivered.len()).map(Step::Deliver).collect();
        let mut optional = Vec::new();
        for (index, request) in self.requests.iter().enumerate() {
            match request.phase {
                Phase::NotStarted => optional.push(Step::Enqueue(index)),
                Phase::Waiting(_) => {
                    required.extend(request.woken.0.load(SeqCst).then_some(Step::Poll(index)));
                    match self.scenario.specs[index].0 {
                        Kind::Cancelled => optional.push(Step::Cancel(index)),
                        Kind::ShortWait if !self.are_timers_expired => {
                            optional.push(Step::ExpireTimers)
                        }
                        _ => {}
                    }
                }
                Phase::Holding(..) => optional.push(Step::Release(index)),
                Phase::Finished => {}
            }
        }
        if let Some(store) = &self.store {
            required.extend(store.list_steps(required.is_empty()).into_iter().map(Step::Store));
        }
        if required.is_empty() {
            self.check_idle_state();
        }
        if self.scenario.has_revocation && !self.is_revoked && !self.arrivals.is_empty() {
            optional.push(Step::Revoke);
        }
        [required, optional].concat()
    }

    /// Whether `step` is the delivery of a grant to a request that has timed out or was cancelled.
    pub fn is_grant_race(&self, step: Step) -> bool {
        let Step::Deliver(index) = step else { return false };
        let (waiter, decision) = &self.undelivered[index];
        let has_expired =
            |request: &Request| request.is_waiting() && request.polls == [false, true];
        decision.is_ok() && (waiter.is_closed() || self.requests.iter().any(has_expired))
    }

    pub fn run_step(&mut self, step: Step) {
        DEFERRED_DECISIONS.take();
        match step {
            Step::Enqueue(index) => {
                let (kind, limit) = self.scenario.specs[index];
                let wait = match kind {
                    Kind::ShortWait => WAIT,
                    Kind::ZeroWait => Duration::ZERO,
                    Kind::LongWait | Kind::Cancelled => 100_000 * WAIT,
                };
                let request = self.locker.lock(KEY).permits(limit).wait(wait);
                self.requests[index].phase = Phase::Waiting(request.into_future());
                self.arrivals.push(index);
                self.poll_request(index);
            }
            Step::Poll(index) => self.poll_request(index),
            Step::Cancel(index) | Step::Release(index) => {
                self.requests[index].phase = Phase::Finished
            }
            Step::Deliver(index) => {
                let (waiter, decision) = self.undelivered.remove(index);
                self.delivered.extend(waiter.send(decision).is_ok().then_some(decision));
            }
            Step::ExpireTimers => {
                self.are_timers_expired = true;
                self.runtime.block_on(tokio::time::sleep(2 * WAIT));
            }
            Step::Revoke => {
                self.is_revoked = true;
                self.locker
                    .0
                    .table
                    .update_key(self.key, Time::ZERO, |s| s.revoke_holders(self.key));
            }
            Step::Store(step) => self.store.as_mut().unwrap().run_step(step),
        }
        self.undelivered.extend(DEFERRED_DECISIONS.take());
        if let Some(store) = &mut self.store {
            store.poll_sync_signal();
        }
        self.check_holders();
    }

    /// Everything on which the rest of the execution depends.
    pub fn compute_fingerprint(&self) -> String {
        let request = |request: &Request| match &request.phase {
            Phase::NotStarted => "not started".into(),
            Phase::Waiting(_) => format!("{:?}", (&request.woken.0, &request.polls)),
            Phase::Holding(guard, _) => {
                format!("{:?}", (guard.get_handle().id, guard.is_lost()))
            }
            Phase::Finished => "finished".into(),
        };
        let requests: Vec<String> = self.requests.iter().map(request).collect();
        let shard = self.locker.0.table.get_shard(self.key).shard.lock();
        let history = (
            &self.arrivals,
            &self.delivered,
            self.are_timers_expired,
            self.is_revoked,
            self.last_token,
        );
        format!("{:?}", (requests, &*shard, &self.store, &self.undelivered, history))
    }

    fn poll_request(&mut self, index: usize) {
        let (request, (kind, limit)) = (&mut self.requests[index], self.scenario.specs[index]);
        let Phase::Waiting(future) = &mut request.phase else { unreachable!() };
        request.polls.push(self.are_timers_expired);
        let Poll::Ready(result) = request.woken.poll_future(future.as_mut()) else { return };
        request.phase = Phase::Finished;
        match result {
            Ok(guard) => {
                if limit == EXCLUSIVE {
                    assert!(guard.token() > self.last_token, "a token did not grow");
                    self.last_token = guard.token();
                }
                let clone = guard.clone();
                let mut lost = Box::pin(async move { clone.lost().await });
                assert!(request.woken.poll_future(lost.as_mut()).is_pending());
                request.phase = Phase::Holding(guard, Some(lost));
            }
            Err(LockError::Busy)
                if kind == Kind::ZeroWait || kind == Kind::ShortWait && self.are_timers_expired => {
            }
            Err(LockError::Lost) if self.is_revoked => {}
            Err(error) => panic!("unexpected rejection: {error}"),
        }
    }

    fn check_holders(&mut self) {
        for request in &mut self.requests {
            if let Phase::Holding(guard, lost_future) = &mut request.phase
                && let Some(mut lost) = lost_future.take_if(|_| guard.is_lost())
            {
                assert!(
                    self.is_revoked && request.woken.0.load(SeqCst),
                    "a holder was not notified"
                );
                assert!(request.woken.poll_future(lost.as_mut()).is_ready());
            }
        }
        assert!(self.is_admissible(None), "too many holders");
    }

    fn check_idle_state(&self) {
        if let Some(&first) = self.arrivals.iter().find(|&&index| self.requests[index].is_waiting())
        {
            assert!(!self.is_admissible(Some(self.scenario.specs[first].1)), "a wake-up was lost");
        } else if self.iter_holder_limits().next().is_none() {
            assert_eq!(self.locker.0.table.get_key_count(), 0, "the table is not empty");
            assert_eq!(self.locker.0.waiter_count.load(SeqCst), 0);
            assert!(self.store.as_ref().is_none_or(MockStore::is_empty), "the store has a claim");
        }
    }

    fn is_admissible(&self, extra_limit: Option<u32>) -> bool {
        let limits: Vec<_> = self.iter_holder_limits().chain(extra_limit).collect();
        limits.iter().all(|&limit| limits.len() <= limit as usize)
    }

    fn iter_holder_limits(&self) -> impl Iterator<Item = u32> {
        let local = self.requests.iter().filter_map(|request| match &request.phase {
            Phase::Holding(guard, _) if !guard.is_lost() => Some(guard.get_handle().id.limit),
            _ => None,
        });
        local.chain(self.store.as_ref().and_then(MockStore::get_contender_limit))
    }
}

impl Request {
    fn is_waiting(&self) -> bool {
        matches!(self.phase, Phase::Waiting(_))
    }
}

impl WakeFlag {
    fn poll_future<T>(
        self: &Arc<Self>,
        future: Pin<&mut (impl Future<Output = T> + ?Sized)>,
    ) -> Poll<T> {
        self.0.store(false, SeqCst);
        future.poll(&mut Context::from_waker(&Waker::from(self.clone())))
    }
}
