//! Runs one script on one connection.

use std::time::Duration;

use redis::{Cmd, Pipeline, ServerError, Value};

use super::{
    connection::{Connection, ScriptMode},
    errors,
    pipeline::SentScript,
};
use crate::LockError;

/// A Lua script with its SHA-1 digest for `EVALSHA`.
pub(crate) struct Script {
    pub source: String,
    digest: String,
}

impl Script {
    pub fn new(source: String) -> Self {
        Self { digest: redis::Script::new(&source).get_hash().to_owned(), source }
    }
}

/// The arguments of `WAIT`: how many replicas must acknowledge a script, and the timeout.
#[derive(Clone, Copy)]
pub(super) struct ReplicaWait {
    count: u32,
    timeout_ms: u32,
}

impl ReplicaWait {
    pub fn new(count: u32, timeout: Duration) -> Option<Self> {
        // A timeout of 0 would make `WAIT` block indefinitely.
        let timeout_ms = u32::try_from(timeout.as_millis()).unwrap_or(u32::MAX).max(1);
        (count > 0).then_some(Self { count, timeout_ms })
    }

    fn validate_reply(self, reply: Value) -> Result<(), LockError> {
        let Self { count, timeout_ms } = self;
        match redis::from_redis_value(reply).unwrap_or(0) {
            acknowledged if count <= acknowledged => Ok(()),
            acknowledged => Err(LockError::unavailable(format_args!(
                "{acknowledged} of {count} replicas acknowledged within {timeout_ms} ms"
            ))),
        }
    }
}

pub(super) struct Invocation<'a> {
    pub script: &'a Script,
    pub keys: &'a [&'a [u8]],
    pub args: &'a [&'a [u8]],
    /// The node is importing the key's slot, so the script must follow `ASKING`.
    pub is_asking: bool,
    /// The last successful script ran on another connection.
    pub is_new_connection: bool,
    pub replica_wait: Option<ReplicaWait>,
}

impl Invocation<'_> {
    /// Returns the script's reply or error reply. After an outer `Err`, `connection` is unusable.
    pub async fn run_on(
        &self,
        connection: &mut Connection,
        mut sent: Option<SentScript>,
    ) -> Result<Result<Value, ServerError>, LockError> {
        loop {
            let is_evalsha = sent.is_some() || connection.script_mode == ScriptMode::Digest;
            let mut replies = match sent.take() {
                Some(sent) => connection.convert_replies(sent.receive_replies().await)?,
                None => {
                    let commands =
                        self.build_pipeline(connection.script_mode, connection.run_id.as_deref());
                    connection.send_pipeline(&commands).await?
                }
            };
            if self.is_asking {
                // If `ASKING` failed, the node has redirected the script and not run it.
                replies.take_required("ASKING")?;
            }
            match replies.take_next() {
                Ok(value) => {
                    if connection.script_mode == ScriptMode::Source {
                        connection.script_mode = ScriptMode::Digest;
                    }
                    if let Some(replica_wait) = self.replica_wait {
                        replica_wait.validate_reply(replies.take_required("WAIT")?)?;
                    }
                    return Ok(Ok(value));
                }
                Err(error) if is_evalsha && error.code() == "NOSCRIPT" => {
                    connection.script_mode = ScriptMode::Source;
                }
                Err(error) if is_evalsha && errors::is_evalsha_forbidden(&error) => {
                    connection.script_mode = ScriptMode::AlwaysSource;
                }
                Err(error) => return Ok(Err(error)),
            }
        }
    }

    pub fn build_pipeline(&self, mode: ScriptMode, run_id: Option<&str>) -> Pipeline {
        let (command, script) = match mode {
            ScriptMode::Digest => ("EVALSHA", self.script.digest.as_str()),
            ScriptMode::Source | ScriptMode::AlwaysSource => ("EVAL", self.script.source.as_str()),
        };
        let server_id = run_id.unwrap_or(if self.is_new_connection { "?" } else { "" });
        let iter_arguments = || self.keys.iter().chain(self.args);
        // The command, the key count and `server_id` fit in 64 bytes.
        let size = 64 + script.len() + iter_arguments().map(|bytes| bytes.len()).sum::<usize>();
        let mut eval = Cmd::with_capacity(4 + self.keys.len() + self.args.len(), size);
        eval.arg(command).arg(script).arg(self.keys.len());
        for bytes in iter_arguments() {
            eval.arg(*bytes);
        }
        eval.arg(server_id);

        let mut commands = Pipeline::with_capacity(1);
        if self.is_asking {
            commands.cmd("ASKING");
        }
        commands.add_command(eval);
        if let Some(ReplicaWait { count, timeout_ms }) = self.replica_wait {
            commands.cmd("WAIT").arg(count).arg(timeout_ms);
        }
        commands
    }
}
