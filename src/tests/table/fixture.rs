//! A shard with a store, whose outcomes the test supplies. Times are in milliseconds.

use super::*;

pub(super) const KEY: Digest = Digest([0; Digest::LEN]);
pub(super) const WRITER: WaiterOptions = build_waiter_options(EXCLUSIVE);
pub(super) const READER: WaiterOptions = build_waiter_options(SHARED);
pub(super) const ZERO_WAIT: WaiterOptions = WaiterOptions { is_timed_out: true, ..WRITER };

pub(super) fn build_deadline(milliseconds: u64) -> Deadline {
    Deadline::At(Time::ZERO + ms(milliseconds))
}

pub(super) struct Table {
    pub shard: Shard<&'static str>,
    ids: Vec<(&'static str, RequestId)>,
    decisions: Vec<(&'static str, Decision)>,
    sequence: u64,
    now: Time,
}

impl Table {
    /// Starts at 100 ms.
    pub fn new() -> Self {
        let (shard, (ids, decisions)) = (Shard::new(true, 0), Default::default());
        let mut table = Self { shard, ids, decisions, sequence: 0, now: Time::ZERO };
        table.set_time(100);
        table
    }

    /// With one request, "holder", which was granted `limit` with token 500.
    pub fn with_holder(limit: u32) -> Self {
        let mut table = Self::new();
        let request = table.enqueue("holder", build_waiter_options(limit)).take_request();
        assert_eq!(table.apply_grant(request, 1, 0).take_decisions(), [("holder", Ok(500))]);
        table
    }

    pub fn set_time(&mut self, milliseconds: u64) -> &mut Self {
        self.now = Time::ZERO + ms(milliseconds);
        self.shard.advance_clock(self.now);
        self
    }

    pub fn enqueue(&mut self, name: &'static str, options: WaiterOptions) -> &mut Self {
        let (id, decision) = self.shard.enqueue_request(KEY.into(), options, || name);
        self.ids.push((name, id));
        self.decisions.extend(decision.map(|decision| (name, decision)));
        self
    }

    pub fn remove(&mut self, name: &str) -> &mut Self {
        assert!(self.shard.remove_request(KEY, self.find_id(name)));
        self
    }

    pub fn remove_oldest(&mut self) -> &mut Self {
        assert!(self.shard.remove_request(KEY, self.ids.remove(0).1));
        self
    }

    /// Returns whether the request stays queued.
    pub fn expire_request(&mut self, name: &str) -> bool {
        self.shard.expire_request(KEY, self.find_id(name))
    }

    pub fn take_decisions(&mut self) -> Vec<(&'static str, Decision)> {
        self.decisions.drain(..).chain(self.shard.take_effects().decisions).collect()
    }

    pub fn take_updates(&mut self, max_count: usize) -> Vec<ClaimUpdate> {
        let mut updates = Vec::new();
        self.sequence += 1;
        self.shard.take_updates(self.sequence, &mut updates, max_count);
        updates
    }

    #[track_caller]
    pub fn take_claim(&mut self) -> Claim {
        self.take_updates(1).pop().expect("no update is due").claim
    }

    #[track_caller]
    pub fn take_request(&mut self) -> PermitRequest {
        self.take_claim().permit_request.expect("the claim has no permit request")
    }

    pub fn get_deadline(&self) -> Deadline {
        self.shard.get_sync_deadline()
    }

    pub fn apply_outcome(&mut self, outcome: Outcome) -> &mut Self {
        self.shard.apply_outcome(KEY, outcome, self.now);
        self
    }

    pub fn apply_grant(&mut self, request: PermitRequest, count: u32, window: u64) -> &mut Self {
        let grant =
            Grant { id: request.id, permit_count: count, token: 500, reuse_window: ms(window) };
        self.apply_outcome(Outcome::Granted(grant))
    }

    /// Takes the key's update, and replies that it is busy for ten seconds.
    #[track_caller]
    pub fn reply_busy(&mut self) -> &mut Self {
        self.take_request();
        self.apply_outcome(Outcome::Waiting { retry_in: ms(10_000) })
    }

    fn find_id(&self, name: &str) -> RequestId {
        self.ids.iter().rfind(|(other, _)| *other == name).unwrap().1
    }
}
