-- Records one process's batch of claim updates, extends its lease, and grants permits.
--
-- Lua allocates every function, captured variable and table again on each run, which costs more
-- than the commands of a typical batch. So the common case is inline code on locals, and the files
-- that define functions are included only in the branches that call them.

-- With `is_server_full`, it only sweeps.
local function run_batch(is_server_full)
  $INCLUDE(format.lua)
  $INCLUDE(arguments.lua)
  local lease_field = 'p' .. caller
  local values = run_command('HMGET', HASH, 'header', 'state', lease_field,
    unpack(args, FIRST_KEY_INDEX, last_key_index))
  $INCLUDE(read_header.lua)
  local stored_clock, stored_token = clock, last_token
  local stored_lease = values[3] and #values[3] >= LEASE_SIZE and values[3] or ('\0'):rep(LEASE_SIZE)
  local lease_sequence, lease_session, lease_deadline, lease_old_deadline, lease_epoch =
    unpack_at(LEASE, stored_lease)
  local revocations = #stored_lease > LEASE_SIZE and stored_lease:sub(LEASE_SIZE + 1) or ''
  if batch_sequence <= lease_sequence
      or pipelined_flag == 1 and batch_sequence > lease_sequence + 1 then
    return redis.error_reply(
      'STALE batch ' .. batch_sequence .. ' cannot follow batch ' .. lease_sequence)
  end

  -- `clock_offset` cancels each step of the server's clock. A step back would extend every lease,
  -- and a step forward would expire it here before it expires in its process.
  local server_time = run_command('TIME')
  server_time = server_time[1] * 1000000 + server_time[2]
  local now = server_time + clock_offset
  if now > max_clock and max_clock > 0 and clock > 0 then now = min_clock end
  if now < clock then now = clock end
  clock, clock_offset = now, now - server_time

  -- A batch that was acknowledged in an earlier epoch may be missing: that loss is already known.
  local is_batch_missing = lease_sequence < acknowledged and lease_sequence > 0
    and (lease_epoch == epoch or acknowledged >= session)
  -- The server may have changed, or lacks an epoch or a batch that it has acknowledged.
  local is_new_epoch = not values[1] or server_id == '?'
    or server_id ~= '' and server_id ~= epoch_server_id
    or known_epoch > epoch
    or known_epoch == epoch and is_batch_missing
  local is_membership_due =
    status ~= UNCHANGED or has_legacy_write or is_new_epoch or known_epoch ~= epoch
  local is_sweep_due = acknowledged < session or now >= sweep_at

  local maintenance
  if is_membership_due or is_sweep_due or is_server_full or revocations ~= '' then
    local function flush_changes()
      $INCLUDE(write_changes.lua)
    end
    $INCLUDE(claims.lua)
    $INCLUDE(members.lua)
    $INCLUDE(maintenance.lua)
    if is_server_full then return values[1] and sweep_full_server() end
    maintenance = { check_membership = check_membership, filter_revocations = filter_revocations,
      run_sweep = run_sweep }
  end

  last_token = max(now, stored_token + 1, known_token + 1)
  -- The kind of reply, or nil if the updates are to be applied.
  local reply_kind = is_membership_due and maintenance.check_membership() or nil

  -- For legacy processes, whose grace period lasts for `longest_lease`.
  -- Every live process syncs within `longest_lease`, so a duration unseen for that long is unused.
  if next_longest_lease < lease_duration then next_longest_lease = lease_duration end
  if now >= longest_lease_until then
    longest_lease, next_longest_lease = next_longest_lease, lease_duration
    longest_lease_until = now + longest_lease
  end
  if longest_lease < lease_duration then longest_lease = lease_duration end

  local is_new_session = lease_session ~= session
  if not reply_kind and is_new_session and acknowledged < session then
    lease_old_deadline, revocations = lease_deadline, ''
  elseif not reply_kind and (is_new_session or lease_deadline <= now) then
    reply_kind = EXPIRED
  end

  local recorded_count, outcomes = 0, { nil, nil }
  if reply_kind then
    revocations = ''
  else
    local renewed_lease =
      pack(LEASE, batch_sequence, session, now + lease_duration, lease_old_deadline, epoch)
    $INCLUDE(apply_updates.lua)
    if revocations ~= '' then
      revocations = maintenance.filter_revocations(revocations, recorded_count)
    end
    pending_writes[write_count + 1], pending_writes[write_count + 2] =
      lease_field, renewed_lease .. revocations
  end
  $INCLUDE(write_changes.lua)
  if is_sweep_due and not reply_kind then maintenance.run_sweep() end

  local member_list = member_version ~= known_version and reply_kind ~= NEW_EPOCH
    and run_command('HMGET', HASH, 'members')[1] or ''
  return pack(REPLY, reply_kind or APPLIED, epoch, last_token, longest_lease, now, member_version,
    grace_until > now and grace_until - now or 0, sweep_at <= now + BUSY_SWEEP_INTERVAL and 1 or 0,
    recorded_count, #member_list, #revocations / DIGEST_SIZE)
    .. member_list .. revocations .. table.concat(outcomes)
end

local reply = catch_errors(run_batch, false)
if reply.err and reply.err:find('OOM command', 1, true) then catch_errors(run_batch, true) end
return reply
