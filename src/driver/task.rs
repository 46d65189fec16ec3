//! Moves requests and events between one [`Driver`] and its [`Store`].

use std::{future::pending, panic::AssertUnwindSafe, pin::pin, time::Duration};

use futures_util::FutureExt;
use tokio::{sync::mpsc::UnboundedReceiver, time::sleep};

use super::{Command, Driver, PipelineTrigger};
use crate::{
    protocol::{StoreEvent, StoreRequest},
    shared_table::SharedTable,
    store::Store,
    time::Deadline,
};

/// A timer stops while the machine is suspended, so the clock is read again at this interval.
const MAX_SLEEP: Duration = Duration::from_millis(250);
/// Keeps a panic that repeats from using a whole core.
const RESTART_DELAY: Duration = Duration::from_millis(100);

pub(super) struct DriverTask {
    pub driver: Driver,
    pub store: Box<dyn Store>,
    pub commands: UnboundedReceiver<Command>,
}

impl DriverTask {
    pub async fn run_task(mut self) {
        while AssertUnwindSafe(self.run_loop()).catch_unwind().await.is_err() {
            self.driver.handle_panic(self.driver.session.table.read_clock());
            sleep(RESTART_DELAY).await;
        }
    }

    async fn run_loop(&mut self) {
        let table = self.driver.session.table.clone();
        loop {
            while let Ok(command) = self.commands.try_recv() {
                self.driver.handle_command(command, table.read_clock());
            }
            if self.driver.is_finished() {
                return;
            }
            let deadline = self.driver.get_next_deadline();
            tokio::select! {
                biased;
                notification = self.store.receive_notification() => {
                    let event = StoreEvent::Notification(notification);
                    self.driver.handle_event(event, table.read_clock());
                }
                Some(command) = self.commands.recv() => {
                    self.driver.handle_command(command, table.read_clock());
                }
                () = sleep_until(&table, deadline) => {
                    if let Some(request) = self.driver.take_request(table.read_clock()) {
                        self.execute_request(&table, &request).await;
                    }
                }
                () = self.driver.session.get_partition().sync_signal.notified() => {}
            }
        }
    }

    async fn execute_request(&mut self, table: &SharedTable, request: &StoreRequest) {
        let pipeline = self.driver.get_pipeline_trigger().and_then(|_| self.store.open_pipeline());
        let store = &mut self.store;
        let mut result = pin!(async {
            match request {
                StoreRequest::Connect => store.connect().await.map(|()| StoreEvent::Connected),
                StoreRequest::Sync(batch) => store.sync_batch(batch).await.map(StoreEvent::Reply),
                StoreRequest::Query(query) => {
                    store.query_claims(query).await.map(StoreEvent::Claims)
                }
            }
        });
        // Updates may be due whose signal is already consumed, so the first check does not wait.
        let mut is_signalled = true;
        let event = loop {
            let partition = self.driver.session.get_partition();
            let trigger = self.driver.get_pipeline_trigger();
            let wait_for_trigger = async {
                let (send_batch, trigger) = pipeline.as_ref().zip(trigger)?;
                match trigger {
                    _ if is_signalled => {}
                    PipelineTrigger::AnyUpdate => partition.sync_signal.notified().await,
                    PipelineTrigger::Backlog => partition.backlog_signal.notified().await,
                }
                Some((send_batch, trigger))
            };
            tokio::select! {
                biased;
                result = &mut result => break result.unwrap_or_else(StoreEvent::Failed),
                Some((send_batch, trigger)) = wait_for_trigger => {
                    let batch = self.driver.take_pipelined_batch(trigger, table.read_clock());
                    is_signalled = batch.inspect(|batch| send_batch(batch)).is_some();
                }
                () = sleep_until(table, self.driver.get_next_deadline()) => {
                    if self.driver.handle_timeout(table.read_clock()) {
                        return;
                    }
                }
            }
        };
        if let Some(mut decisions) = self.driver.handle_event(event, table.read_clock()) {
            decisions.throttle_rejections().map(tokio::spawn);
        }
    }
}

/// Is ready at once for a deadline that is due, where a timer would wait for its next tick.
async fn sleep_until(table: &SharedTable, deadline: Deadline) {
    match deadline {
        Deadline::At(time) => {
            while let remaining = time.duration_since(table.read_clock())
                && !remaining.is_zero()
            {
                sleep(remaining.min(MAX_SLEEP)).await;
            }
        }
        Deadline::Now => {}
        Deadline::Never => pending().await,
    }
}
