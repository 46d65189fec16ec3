//! The holds and faults recorded in one environment, and the invariant checks on them.

use std::{collections::BTreeMap, fmt, time::Duration};

use rustix::time::{ClockId, clock_gettime};

/// Reads the system-wide monotonic clock. Unlike an `Instant`, the value can be serialized.
pub fn read_clock() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap()
}

/// The interval in which a request held a key and its guard was not lost.
#[derive(Clone, Copy, Debug)]
pub struct Hold {
    pub key: usize,
    pub process: u32,
    pub limit: u32,
    pub token: i64,
    pub started_at: Duration,
    /// The last time at which `is_lost` was known to be false.
    pub valid_until: Duration,
}

#[derive(Debug)]
pub struct Round {
    pub faults: Vec<String>,
    pub started_at: Duration,
    /// From clearing the faults until every process was granted every hot key. `None` on timeout.
    pub recovery_time: Option<Duration>,
    /// What the recovery guarantee allows.
    pub recovery_limit: Duration,
}

impl Round {
    /// By how much the recovery exceeded its limit. `Duration::MAX` if it timed out.
    pub fn get_excess(&self) -> Duration {
        self.recovery_time.map_or(Duration::MAX, |time| time.saturating_sub(self.recovery_limit))
    }
}

#[derive(Default)]
pub struct History {
    /// Ordered by key, start time and process.
    holds: BTreeMap<(usize, Duration, u32), Hold>,
    pub rounds: Vec<Round>,
    pub loss_count: usize,
}

#[derive(Debug)]
pub enum Violation {
    /// Concurrent holds of one key, more than the smallest `limit` among them.
    Overlap(Vec<Hold>),
    /// Consecutive exclusive holds of a key, where the token does not increase or reaches 2⁵³.
    TokenOrder([Hold; 2]),
    /// The start time of a round whose recovery exceeded its limit and the tolerance.
    SlowRecovery(Duration),
}

impl History {
    /// A later report of the same hold replaces the earlier.
    pub fn record_hold(&mut self, hold: Hold) {
        self.holds.insert((hold.key, hold.started_at, hold.process), hold);
    }

    pub fn iter_holds(&self) -> impl ExactSizeIterator<Item = &Hold> {
        self.holds.values()
    }

    pub fn find_violations(&self, recovery_tolerance: Duration) -> Vec<Violation> {
        let mut violations = Vec::new();
        let mut active: Vec<Hold> = Vec::new();
        let mut last_exclusive = BTreeMap::new();
        for &hold in self.iter_holds() {
            active.retain(|prior| prior.key == hold.key && prior.valid_until > hold.started_at);
            active.push(hold);
            if active.iter().any(|holder| active.len() > holder.limit as usize) {
                violations.push(Violation::Overlap(active.clone()));
            }
            if hold.limit == 1
                && let Some(previous) = last_exclusive.insert(hold.key, hold)
                && !(previous.token + 1..1 << 53).contains(&hold.token)
            {
                violations.push(Violation::TokenOrder([previous, hold]));
            }
        }
        let slow_rounds =
            self.rounds.iter().filter(|round| round.get_excess() > recovery_tolerance);
        violations.extend(slow_rounds.map(|round| Violation::SlowRecovery(round.started_at)));
        violations
    }

    /// Formats `violation` with the last round that started before it.
    pub fn describe_violation(&self, violation: &Violation) -> String {
        let occurred_at = match violation {
            Violation::Overlap(holds) => holds[holds.len() - 1].started_at,
            Violation::TokenOrder([_, second]) => second.started_at,
            Violation::SlowRecovery(started_at) => *started_at,
        };
        let round = self.rounds.iter().rfind(|round| round.started_at <= occurred_at);
        format!("{violation:?} in {round:?}")
    }
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, process, limit, token, started_at, valid_until } = self;
        let (start_ns, end_ns) = (started_at.as_nanos(), valid_until.as_nanos());
        write!(f, "{key} {process} {limit} {token} {start_ns} {end_ns}")
    }
}

impl Hold {
    pub fn parse(line: &str) -> Self {
        let mut numbers = line.split(' ').map(|number| number.parse::<i64>().unwrap());
        let mut next_number = || numbers.next().unwrap();
        Self {
            key: next_number() as usize,
            process: next_number() as u32,
            limit: next_number() as u32,
            token: next_number(),
            started_at: Duration::from_nanos(next_number() as u64),
            valid_until: Duration::from_nanos(next_number() as u64),
        }
    }
}

mod tests {
    use std::assert_matches;

    use super::*;

    /// The violations among `holds` of one key, each given as its limit, token, start and end.
    fn check_holds(holds: &[(u32, i64, u64, u64)]) -> Vec<Violation> {
        let mut history = History::default();
        for &(limit, token, started_at, end) in holds {
            let [started_at, valid_until] = [started_at, end].map(Duration::from_secs);
            history.record_hold(Hold { key: 0, process: 0, limit, token, started_at, valid_until });
        }
        history.find_violations(Duration::ZERO)
    }

    #[test]
    fn checker_applies_smallest_limit_among_holders() {
        assert!(check_holds(&[(2, 1, 0, 9), (3, 1, 1, 2), (3, 1, 3, 4), (1, 2, 9, 10)]).is_empty());
        let over_limit = check_holds(&[(2, 1, 0, 9), (3, 1, 1, 9), (3, 1, 2, 9)]);
        assert_matches!(over_limit[..], [Violation::Overlap(_)]);
        let shared_and_exclusive = check_holds(&[(1, 1, 0, 9), (u32::MAX, 2, 1, 2)]);
        assert_matches!(shared_and_exclusive[..], [Violation::Overlap(_)]);
    }

    #[test]
    fn checker_detects_repeated_or_out_of_range_token() {
        for token in [5, 1 << 53] {
            let violations = check_holds(&[(1, 5, 0, 1), (1, token, 2, 3)]);
            assert_matches!(violations[..], [Violation::TokenOrder(_)]);
        }
    }

    #[test]
    fn checker_detects_slow_or_missing_recovery() {
        let (recovery_limit, started_at) = (Duration::from_secs(1), Duration::ZERO);
        let build_round = |factor: Option<u32>| {
            let recovery_time = factor.map(|factor| factor * recovery_limit);
            Round { faults: Vec::new(), started_at, recovery_time, recovery_limit }
        };
        let rounds = [Some(2), Some(3), None].map(build_round).into();
        assert_eq!(
            History { rounds, ..History::default() }.find_violations(recovery_limit).len(),
            2
        );
    }
}
