-- New epochs, pending revocations and the sweep. Requires members.lua and sync_batch.lua's locals.

local UNKNOWN_SERVER_ID = '----------------------------------------'
-- The first two fields of a CLAIM: `process` and `sequence`.
local CLAIM_PREFIX = '<c8I6'

local function begin_epoch()
  -- Tokens follow the clock, so it resumes from where the caller expects it.
  local clock_lag = max(0, known_token - now, min_clock - now)
  now = now + clock_lag
  clock, clock_offset = now, clock_offset + clock_lag
  epoch, epoch_started_at = max(now, epoch + 1, known_epoch + 1), now
  epoch_server_id = #server_id == #UNKNOWN_SERVER_ID and server_id or UNKNOWN_SERVER_ID
  begin_grace_period()
end

-- The caller's epoch has ended, so the store may have lost its claims.
local function handle_stale_epoch()
  -- A process that never reports may have had any token up to the lost clock.
  last_token = max(last_token, max_clock)
  -- A legacy process starts a grace period of this length.
  next_longest_lease = max(next_longest_lease, known_longest_lease)
  longest_lease = max(longest_lease, known_longest_lease)
  add_caller_to_grace_period()
end

-- Handles all that precedes the updates, for a batch that is not the common case. Returns the kind
-- of reply, or nil if the updates are to be applied.
local function check_membership()
  local kind
  if has_legacy_write then record_legacy_write(stored_clock) end
  if is_new_epoch then begin_epoch() end
  if known_epoch ~= 0 and known_epoch ~= epoch then
    handle_stale_epoch()
    kind = NEW_EPOCH
  elseif status ~= UNCHANGED then
    kind = record_report()
    if kind and not is_new_epoch then
      -- A new process cannot detect a step of the clock, so the members get to read it first.
      clock, last_token = stored_clock, max(stored_token, known_token) + 1
    end
  end
  store_members()
  return kind
end

-- Returns `pending_revocations` without the keys of the batch's first `recorded_count` updates.
local function filter_revocations(pending_revocations, recorded_count)
  local is_recorded, remaining = {}, {}
  for i = FIRST_KEY_INDEX, FIRST_KEY_INDEX + recorded_count - 1 do is_recorded[ARGV[i]] = true end
  for offset = 1, #pending_revocations, DIGEST_SIZE do
    local digest = pending_revocations:sub(offset, offset + DIGEST_SIZE - 1)
    if not is_recorded[digest] then remaining[#remaining + 1] = digest end
  end
  return table.concat(remaining)
end

-- Checks only the first claim: if it is unexpired, its next update removes the expired ones.
local function sweep_key(digest, stored, can_grant)
  if #stored < CLAIM_SIZE or get_claim_deadline(unpack_at(CLAIM_PREFIX, stored)) > now then return end
  local claims = parse_claims(stored)
  if claims then
    if can_grant then grant_permits(digest, claims) end
    store_claims(digest, claims, stored)
  end
end

-- Removes the expired claims and leases in one HSCAN page.
local function sweep_page(can_grant)
  local page =
    run_command('HSCAN', HASH, string.format('%.0f', sweep_cursor), 'COUNT', SWEEP_PAGE_SIZE)
  local entries, deletes = page[2], pending_deletes
  sweep_at = now + BUSY_SWEEP_INTERVAL
  -- A minimum budget, so that large batches cannot starve the sweep.
  work_budget = max(work_budget, SWEEP_PAGE_SIZE)
  for i = 1, #entries, 2 do
    if work_budget <= 0 then return end
    local field, stored = entries[i], entries[i + 1]
    if #field == DIGEST_SIZE then
      sweep_key(field, stored, can_grant)
    elseif #field == 1 + #caller and field:sub(1, 1) == 'p' then
      local lease = parse_lease(stored)
      if max(lease.deadline, lease.old_deadline) <= now then deletes[#deletes + 1] = field end
    end
  end
  sweep_cursor = tonumber(page[1])
  if #deletes == 0 or sweep_cursor == 0 then sweep_at = now + IDLE_SWEEP_INTERVAL end
end

local function run_sweep()
  pending_writes, pending_deletes, pending_notifications = {}, {}, {}
  sweep_page(true)
  -- A member that has not resynced must be removed at once, or the next loss would wait for it too.
  if now < grace_until then sweep_at = min(sweep_at, grace_until) end
  if now >= prune_at then
    work_budget = SWEEP_PAGE_SIZE
    prune_members()
  end
  -- Runs HDEL in any case, so that the first batch of a process detects an ACL error.
  pending_deletes[#pending_deletes + 1] = ''
  flush_changes()
end

-- The server is full and has rejected the batch. Expired claims may be what fills it. This grants
-- nothing, because the batch may have been the first of a new epoch.
local function sweep_full_server()
  sweep_page(false)
  pending_deletes[#pending_deletes + 1] = ''
  flush_changes()
end
