-- The general case of a claim update. Requires claims.lua and arguments.lua.

-- A longer queue takes a noticeable part of the work budget to read.
local SHORT_QUEUE_LENGTH = $WORK_BUDGET / 30
-- The first waiter of a long queue removes its expired claims in the first second of each period.
local CLEANUP_PERIOD, CLEANUP_DURATION = 8000000, 1000000
-- From the last byte of a CLAIM back to the first byte of its `enqueued_at`.
local ENQUEUED_AT_FROM_END = 8

-- Whether the claim was updated in this epoch. An older one may have been released since.
local function is_confirmed(claim)
  local lease = get_lease(claim.process)
  return lease.epoch == epoch and claim.sequence >= lease.session
end

-- Held permits with no stored claim are accepted only in the grace period, and within the limit.
local function can_restore_claim(claims, claim)
  local holder_count, min_limit = count_holders(claims, is_confirmed)
  return now < grace_until
    and holder_count + claim.held_count <= min(min_limit, claim.held_limit)
end

local function remove_caller_claim(claims)
  for i = 1, #claims do
    if claims[i].process == caller then return table.remove(claims, i) end
  end
end

local function insert_claim(claims, claim)
  local index = #claims + 1
  while index > 1 and claims[index - 1].enqueued_at > claim.enqueued_at do index = index - 1 end
  table.insert(claims, index, claim)
end

-- The earliest time at which the key can become free with no update from another process.
local function get_retry_time(claims)
  if now < grace_until then return grace_until end
  local time = now + lease_duration
  for i = 1, #claims do time = min(time, get_claim_deadline(claims[i].process, claims[i].sequence)) end
  return time
end

-- The offset of the caller's claim in `stored`, or nil.
local function find_caller_claim(stored)
  local offset = stored:find(caller, 1, true)
  while offset and offset % CLAIM_SIZE ~= 1 do offset = stored:find(caller, offset + 1, true) end
  return offset
end

-- The claim before `end_offset` that alone prevents a grant to `claim`: the first waiter or else,
-- with `can_be_holder`, one whose permits fill the limit of `claim`. Returns nil without one.
local function find_blocker(stored, end_offset, claim, can_be_holder)
  local holder
  for offset = 1, end_offset - 1, CLAIM_SIZE do
    local other = parse_claim(stored, offset)
    if not other then return nil end
    if other.requested_count > 0 and other.granted_count == 0 then return other end
    if can_be_holder and count_permits(other) >= claim.limit then holder = other end
  end
  return holder
end

-- Updates a claim with no permits that is behind an unexpired blocker, which can change no grant.
-- It reads only the ends of the queue. Returns the outcome, or nil for any other case.
local function update_queued_claim(digest, stored, claim)
  if claim.held_count > 0 or #stored % CLAIM_SIZE ~= 0 then return nil end
  local offset = find_caller_claim(stored)
  local old = offset and parse_claim(stored, offset)
  if offset and (not old or count_permits(old) > 0) then return nil end
  local is_same_request =
    old and old.sequence >= session and old.permit_request_id == claim.permit_request_id
  -- Any other update of the first waiter can unblock the claims after it.
  local blocker = find_blocker(stored, offset or #stored, claim, is_same_request
    and claim.requested_count > 0 and now >= grace_until and now % CLEANUP_PERIOD >= CLEANUP_DURATION)
  local deadline = blocker and get_claim_deadline(blocker.process, blocker.sequence)
  if not deadline or deadline <= now then return nil end

  if is_same_request then
    claim.sequence, claim.token, claim.enqueued_at = old.sequence, old.token, old.enqueued_at
  elseif claim.enqueued_at < blocker.enqueued_at then
    return nil
  end
  local packed = claim.requested_count > 0 and pack_claim(claim) or ''
  work_budget = work_budget - 4 - #stored / CLAIM_SIZE / 64
  if packed ~= (offset and stored:sub(offset, offset + CLAIM_SIZE - 1) or '') then
    local others = offset and stored:sub(1, offset - 1) .. stored:sub(offset + CLAIM_SIZE) or stored
    local length = is_same_request and offset - 1 or #others
    while not is_same_request and packed ~= ''
        and unpack_at('<d', others, length - ENQUEUED_AT_FROM_END) > claim.enqueued_at do
      length = length - CLAIM_SIZE
    end
    pending_writes[#pending_writes + 1], pending_writes[#pending_writes + 2] =
      digest, others:sub(1, length) .. packed .. others:sub(length + 1)
  end
  return packed == '' and RECORDED or WAITING .. pack('<d', deadline - now)
end

-- Replaces the caller's claim on the key `digest` with `claim`, and returns the outcome.
local function update_claim(digest, stored, claim)
  local outcome = #stored > SHORT_QUEUE_LENGTH * CLAIM_SIZE and update_queued_claim(digest, stored, claim)
  if outcome then return outcome end
  local claims = parse_claims(stored)
  if not claims then return INVALID_VALUE end
  local old = remove_caller_claim(claims)
  -- Only this flag carries over from a claim of an earlier session.
  local is_revoked = old and old.is_revoked
  if old and old.sequence >= session then
    claim.token = old.token
    if claim.permit_request_id == old.permit_request_id then
      claim.granted_count, claim.enqueued_at = old.granted_count, old.enqueued_at
    end
  elseif claim.held_count > 0 and not can_restore_claim(claims, claim) then
    is_revoked, claim.held_count, claim.requested_count = true, 0, 0
  end
  claim.is_revoked = is_revoked and count_permits(claim) > 0
  if claim.held_count > 0 or claim.requested_count > 0 then insert_claim(claims, claim) end
  grant_permits(digest, claims, caller)
  store_claims(digest, claims, stored)

  if is_revoked then return REVOKED end
  if claim.granted_count > 0 then return GRANTED .. pack_grant(claims, claim) end
  if claim.requested_count > 0 then return WAITING .. pack('<d', get_retry_time(claims) - now) end
  return RECORDED
end
