//! One process: a real driver, with the I/O of `driver::task` replaced by events.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::FutureExt;

use crate::{
    driver::{Command, Driver, PipelineTrigger, session::Session},
    key_encoding::Digest,
    protocol::{
        AppliedBatch, LeaseScope, Notification, ProcessId, Reply, StoreEvent, StoreRequest,
    },
    shared_table::{SharedTable, send_decision},
    time::{Deadline, Time},
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Admission {
    Pending,
    /// The store admitted the process before `JOIN_TIMEOUT`, and has lost no data since.
    Confirmed,
    Unconfirmed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum RequestNumber {
    Connect(u64),
    Batch(u64),
}

pub(super) struct Process {
    pub driver: Driver,
    pub table: Arc<SharedTable>,
    pub lease: Duration,
    pub is_alive: bool,
    pub suspended_until: Time,
    pub disconnected_until: Time,
    pub notifications: Vec<Notification>,
    pub commands: Vec<Command>,
    pub is_exiting: bool,
    pub admission: Admission,
    /// The last member list that it received.
    pub members: Vec<ProcessId>,
    pub connection: u64,
    /// The connection on which a script last succeeded.
    last_used_connection: Option<u64>,
    /// Identifies the request in flight, so that a duplicated reply is ignored.
    awaited_request: Option<RequestNumber>,
    connect_count: u64,
    /// The results of pipelined batches that are not awaited yet, with their connection.
    early_results: HashMap<RequestNumber, (u64, StoreEvent)>,
    /// Half of the processes pipeline every update, whatever the round trip.
    is_eager: bool,
    /// When its last packet reaches the store.
    pub last_arrival: Time,
    wake_deadline: Deadline,
}

impl Process {
    pub fn new(id: ProcessId, lease: Duration) -> Self {
        let table = Arc::new(SharedTable::new(1, send_decision));
        Self {
            driver: Driver::new(Session::new(table.clone(), 0, lease, LeaseScope::PerProcess), id),
            table,
            lease,
            is_alive: true,
            suspended_until: Time::ZERO,
            disconnected_until: Time::ZERO,
            notifications: Vec::new(),
            commands: Vec::new(),
            is_exiting: false,
            admission: Admission::Pending,
            members: Vec::new(),
            connection: 0,
            last_used_connection: None,
            awaited_request: None,
            connect_count: 0,
            early_results: HashMap::new(),
            is_eager: id.0.is_multiple_of(2),
            last_arrival: Time::ZERO,
            wake_deadline: Deadline::Now,
        }
    }

    pub fn get_lease_deadline(&self) -> Deadline {
        self.table.partitions[0].get_lease_deadline()
    }

    pub fn is_holder(&self, key: Digest, id: crate::table::RequestId) -> bool {
        self.table.get_shard(key).shard.lock().is_holder(key, id)
    }

    pub fn get_wake_deadline(&self) -> Deadline {
        let deadline = self.wake_deadline.max(Deadline::At(self.suspended_until));
        if self.is_alive { deadline } else { Deadline::Never }
    }

    pub fn has_reconnected(&self) -> bool {
        self.last_used_connection.is_some_and(|connection| connection != self.connection)
    }

    /// Runs the driver only if something has woken it, so that a lost wake-up fails the test.
    pub fn poll_driver(&mut self, now: Time) -> Option<(RequestNumber, StoreRequest)> {
        if !self.is_alive || now < self.suspended_until {
            return None;
        }
        if self.awaited_request.is_some() {
            if !self.driver.handle_timeout(now) {
                let trigger = match self.is_eager && self.driver.can_pipeline() {
                    true => PipelineTrigger::AnyUpdate,
                    false => self.driver.get_pipeline_trigger()?,
                };
                let batch = self.driver.take_pipelined_batch(trigger, now)?;
                return Some((RequestNumber::Batch(batch.sequence), StoreRequest::Sync(batch)));
            }
            (self.connection, self.awaited_request) = (self.connection + 1, None);
        }
        let is_notified = self.table.partitions[0].sync_signal.notified().now_or_never().is_some();
        let has_input = !self.notifications.is_empty() || !self.commands.is_empty();
        if !is_notified && !has_input && !self.wake_deadline.is_due(now) {
            return None;
        }
        self.commands.drain(..).for_each(|command| self.driver.handle_command(command, now));
        for notification in self.notifications.drain(..) {
            self.driver.handle_event(StoreEvent::Notification(notification), now);
        }
        let request = self.driver.take_request(now);
        self.wake_deadline = self.driver.get_next_deadline();
        let number = match request.as_ref()? {
            StoreRequest::Sync(batch) => RequestNumber::Batch(batch.sequence),
            _ => {
                self.connect_count += 1;
                RequestNumber::Connect(self.connect_count)
            }
        };
        self.awaited_request = Some(number);
        if let Some((connection, event)) = self.early_results.remove(&number) {
            self.receive_result(number, connection, event, now);
        }
        let is_sent = matches!(&request, Some(StoreRequest::Sync(batch)) if batch.is_pipelined);
        Some(number).zip(request).filter(|_| !is_sent)
    }

    /// Passes the result of a request to the driver, once it awaits that request.
    pub fn receive_result(
        &mut self,
        number: RequestNumber,
        connection: u64,
        event: StoreEvent,
        now: Time,
    ) {
        if self.awaited_request != Some(number) {
            self.early_results.entry(number).or_insert((connection, event));
        } else {
            if matches!(event, StoreEvent::Reply(_) | StoreEvent::Claims(_)) {
                self.last_used_connection = Some(connection);
            }
            if let StoreEvent::Reply(
                Reply::Applied(AppliedBatch { members: Some(members), .. })
                | Reply::Joining { members: Some(members), .. },
            ) = &event
            {
                self.members = members.iter().map(|member| member.process).collect();
            }
            self.driver.handle_event(event, now);
            (self.awaited_request, self.wake_deadline) = (None, Deadline::Now);
        }
    }
}
