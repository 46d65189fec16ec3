//! Assembles the hash store's scripts from the Lua files. `.ci/lint-lua` checks the result.

use crate::{
    protocol::{JOIN_TIMEOUT, REUSE_WINDOW, TOKENS_PER_GRANT},
    store::redis::{Scripts, client::Script},
};

/// Limits the work of one batch, so that it blocks Redis for less than 2 ms. A key that is not on
/// the fast path costs 2, plus 1 for each of its claims.
pub(crate) const WORK_BUDGET: u32 = 240;

/// The text of each `$INCLUDE(name)`. A file precedes those that it includes.
const INCLUDED_FILES: [(&str, &str); 10] = [
    ("arguments.lua", include_str!("lua/arguments.lua")),
    ("format.lua", include_str!("lua/format.lua")),
    ("read_header.lua", include_str!("lua/read_header.lua")),
    ("apply_updates.lua", include_str!("lua/apply_updates.lua")),
    ("write_changes.lua", include_str!("lua/write_changes.lua")),
    ("claims.lua", include_str!("lua/claims.lua")),
    ("leases.lua", include_str!("lua/leases.lua")),
    ("claim_update.lua", include_str!("lua/claim_update.lua")),
    ("members.lua", include_str!("lua/members.lua")),
    ("maintenance.lua", include_str!("lua/maintenance.lua")),
];

/// Replaces each `$INCLUDE(name)` and `$PLACEHOLDER` in the scripts.
pub(crate) fn assemble_scripts(work_budget: u32) -> Scripts {
    let assemble = |main_file: &str| {
        let mut source = [include_str!("../command.lua"), main_file].concat();
        for (name, text) in INCLUDED_FILES {
            source = source.replace(&format!("$INCLUDE({name})"), text);
        }
        let source = source
            .replace("$JOIN_TIMEOUT", &JOIN_TIMEOUT.as_micros().to_string())
            .replace("$WORK_BUDGET", &work_budget.to_string())
            .replace("$REUSE_WINDOW", &REUSE_WINDOW.as_micros().to_string())
            .replace("$TOKENS_PER_GRANT", &TOKENS_PER_GRANT.to_string());
        Script::new(source)
    };
    Scripts {
        sync_batch: assemble(include_str!("lua/sync_batch.lua")),
        query: assemble(include_str!("lua/query.lua")),
    }
}
