//! The recovery time that the guarantee allows each round.

use std::time::Duration;

/// The limit if every process can reach the store.
pub const RECOVERY_LIMIT: Duration = Duration::from_secs(1);
/// How long after its lease a process may still be a member, since only a batch removes it.
const REMOVAL_DELAY: Duration = Duration::from_secs(1);

/// The processes that have ended. The store cannot tell them from unreachable ones, so it may wait
/// for their leases while they are members.
#[derive(Default)]
pub struct EndedProcesses(Vec<EndedProcess>);

struct EndedProcess {
    lease: Duration,
    member_until: Duration,
}

impl EndedProcesses {
    pub fn add_process(&mut self, lease: Duration, ended_at: Duration) {
        self.0.push(EndedProcess { lease, member_until: ended_at + lease + REMOVAL_DELAY });
    }

    /// The store cancels a suspension as a step of its clock, so no lease elapses in it.
    pub fn record_suspension(&mut self, duration: Duration) {
        self.0.iter_mut().for_each(|process| process.member_until += duration);
    }

    /// Call this at the start of each round, before the snapshot that its fault may restore.
    pub fn remove_former_members(&mut self, now: Duration) {
        self.0.retain(|process| process.member_until > now);
    }

    pub fn get_recovery_limit(&self) -> Duration {
        self.0.iter().map(|process| process.lease).fold(RECOVERY_LIMIT, Duration::max)
    }
}

#[test]
fn ended_process_extends_limit_only_while_it_may_be_a_member() {
    let (mut processes, lease) = (EndedProcesses::default(), Duration::from_secs(5));
    processes.add_process(lease, Duration::from_secs(10));
    processes.record_suspension(Duration::from_secs(2));
    for (now_ms, expected) in [(17_999, lease), (18_000, RECOVERY_LIMIT)] {
        processes.remove_former_members(Duration::from_millis(now_ms));
        assert_eq!(processes.get_recovery_limit(), expected, "at {now_ms} ms");
    }
}
