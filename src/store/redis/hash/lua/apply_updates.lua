-- Applies the batch's updates, and sets `recorded_count` and `outcomes`. `values[i]` is the stored
-- value of the key ARGV[i]. Acquiring a free key and releasing an uncontended one are the fast path.
-- `write_count` is the length of `pending_writes`, which `#` would search for.

local write_count, delete_count, outcome_count = #pending_writes, #pending_deletes, 0
local run_start, end_index, run_offset = FIRST_KEY_INDEX, last_key_index + 1, 1
local last_deleted, last_outcome, update_contended_key
while run_start < end_index do
  local key_count, run_held_count, run_held_limit, run_request_id, run_limit, run_requested_count,
    run_flags, next_offset = unpack_at(CLAIM_RUN, args[2], run_offset)
  local is_release = run_held_count == 0 and run_requested_count == 0
  local is_acquire = run_held_count == 0 and run_requested_count > 0 and run_flags == 0
    and now >= grace_until
  local granted_claim, granted_outcome
  for key_index = run_start, run_start + key_count - 1 do
    local key, key_value, key_outcome = args[key_index], values[key_index], RECORDED
    if is_acquire and not key_value then
      if not granted_claim then
        granted_claim = pack(CLAIM, caller, batch_sequence, 0, 0, last_token, run_request_id,
          run_limit, run_requested_count, run_requested_count, now, 0)
        granted_outcome =
          GRANTED .. pack(GRANT, run_request_id, run_requested_count, last_token, lease_duration)
      end
      write_count, key_outcome = write_count + 2, granted_outcome
      pending_writes[write_count - 1], pending_writes[write_count] = key, granted_claim
    -- The only claim is the caller's, and its last byte (the flags) is 0.
    elseif is_release and key_value and (key_value == last_deleted or #key_value == CLAIM_SIZE
        and key_value:sub(1, #caller) == caller and key_value:byte(CLAIM_SIZE) == 0) then
      delete_count, last_deleted = delete_count + 1, key_value
      pending_deletes[delete_count] = key
    -- A full server must accept a batch of cancellations too, or it would delay the releases.
    elseif is_release and not key_value then
      if key_count == last_key_index - FIRST_KEY_INDEX + 1 then
        delete_count = delete_count + 1
        pending_deletes[delete_count] = key
      end
    elseif work_budget <= 0 then
      end_index = key_index
      break
    else
      if not update_contended_key then
        $INCLUDE(claims.lua)
        $INCLUDE(claim_update.lua)
        update_contended_key, leases[caller] = update_claim, parse_lease(renewed_lease)
      end
      local wait_duration =
        unpack_at(WAIT_DURATION, args[3], (key_index - FIRST_KEY_INDEX) * WAIT_DURATION_SIZE + 1)
      key_outcome = update_contended_key(key, key_value or '', { process = caller,
        sequence = batch_sequence, held_count = run_held_count, held_limit = run_held_limit,
        token = last_token, permit_request_id = run_request_id, limit = run_limit,
        requested_count = run_requested_count, granted_count = 0, enqueued_at = now - wait_duration,
        has_other_limits = run_flags == 1 })
      write_count, delete_count = #pending_writes, #pending_deletes
    end
    if key_outcome ~= last_outcome then
      outcome_count, last_outcome = outcome_count + 1, key_outcome
      outcomes[outcome_count] = pack(INDEXED_OUTCOME, key_index - FIRST_KEY_INDEX, key_outcome)
    end
  end
  run_start, run_offset = run_start + key_count, next_offset
end
recorded_count = end_index - FIRST_KEY_INDEX
