//! Sends scripts while an earlier one is in flight on the same connection.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, MaybeDone, maybe_done},
};
use parking_lot::Mutex;
use redis::{RedisResult, Value, aio::MultiplexedConnection};
use tokio::task::coop;

use super::{PrimaryClient, Script, connection::ScriptMode, script::Invocation};

/// The replies to a script that was sent with `EVALSHA`.
pub(crate) struct SentScript(MaybeDone<BoxFuture<'static, RedisResult<Vec<Value>>>>);

/// By ascending number.
pub(super) type SentScripts = Mutex<VecDeque<(u64, SentScript)>>;

pub(crate) struct ScriptPipeline {
    commands: MultiplexedConnection,
    run_id: Option<Arc<str>>,
    /// Ends with the connection.
    sent_scripts: Weak<SentScripts>,
}

impl PrimaryClient {
    /// `None` unless a script has succeeded on the connection, and needs only `EVALSHA`.
    pub fn open_pipeline(&self) -> Option<ScriptPipeline> {
        let active = self.active.as_ref().filter(|active| active.importer.is_none())?;
        let is_ready = self.last_successful == Some(active.primary.id)
            && active.primary.script_mode == ScriptMode::Digest
            && self.replica_wait.is_none();
        is_ready.then(|| ScriptPipeline {
            commands: active.primary.commands.clone(),
            run_id: active.primary.run_id.clone(),
            sent_scripts: Arc::downgrade(&active.sent_scripts),
        })
    }

    /// The script that was sent as `number` on the current connection. Discards the earlier ones.
    pub fn take_sent_script(&mut self, number: u64) -> Option<SentScript> {
        let active = self.active.as_ref().filter(|active| !active.primary.is_closed())?;
        let mut scripts = active.sent_scripts.lock();
        scripts.retain(|&(other, _)| other >= number);
        scripts.pop_front_if(|(other, _)| *other == number).map(|(_, script)| script)
    }
}

impl ScriptPipeline {
    /// Does nothing if the client has replaced the connection.
    pub fn send_script(&self, number: u64, script: &Script, keys: &[&[u8]], args: &[&[u8]]) {
        let Some(sent_scripts) = self.sent_scripts.upgrade() else { return };
        let invocation = Invocation {
            script,
            keys,
            args,
            is_asking: false,
            is_new_connection: false,
            replica_wait: None,
        };
        let command = invocation.build_pipeline(ScriptMode::Digest, self.run_id.as_deref());
        let mut connection = self.commands.clone();
        let replies = async move { connection.send_packed_commands(&command, 0, 1).await };
        let mut replies = maybe_done(coop::unconstrained(replies).boxed());
        // The first poll queues the command.
        (&mut replies).now_or_never();
        sent_scripts.lock().push_back((number, SentScript(replies)));
    }
}

impl SentScript {
    pub(super) async fn receive_replies(self) -> RedisResult<Vec<Value>> {
        match self.0 {
            MaybeDone::Future(replies) => replies.await,
            MaybeDone::Done(replies) => replies,
            MaybeDone::Gone => unreachable!("the output is never taken"),
        }
    }
}
