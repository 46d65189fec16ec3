-- One key's claims, ordered by `enqueued_at`, and the admission rule. Requires read_header.lua and `now`.

local REUSE_WINDOW, TOKENS_PER_GRANT = $REUSE_WINDOW, $TOKENS_PER_GRANT
-- A reuse window ends at most this long after the next process's first waiter arrived.
local ORDER_TOLERANCE = 5000

$INCLUDE(leases.lua)

local function notify_process(process, payload)
  pending_notifications[#pending_notifications + 1] =
    string.format('%s:%08x%08x', HASH, unpack_at('>I4I4', process))
  pending_notifications[#pending_notifications + 1] = payload
end

-- When a claim that `process` last updated in batch `sequence` expires.
local function get_claim_deadline(process, sequence)
  local lease = get_lease(process)
  return sequence >= lease.session and lease.deadline or lease.old_deadline
end

local function count_permits(claim)
  return claim.held_count + claim.granted_count
end

-- Returns nil if the bytes at `offset` are not a claim.
local function parse_claim(stored, offset)
  local process, sequence, held_count, held_limit, token, id, limit, requested_count, granted_count,
    enqueued_at, flags = unpack_at(CLAIM, stored, offset)
  -- Arbitrary bytes must not parse as an expired claim, whose token would reach the header.
  if flags > 3 or not (token >= 1 and token < 2 ^ 53) then return nil end
  return { process = process, sequence = sequence, held_count = held_count, held_limit = held_limit,
    token = token, permit_request_id = id, limit = limit, requested_count = requested_count,
    granted_count = granted_count, enqueued_at = enqueued_at, has_other_limits = flags % 2 == 1,
    is_revoked = flags >= 2 }
end

local function pack_claim(c)
  return pack(CLAIM, c.process, c.sequence, c.held_count, c.held_limit, c.token, c.permit_request_id,
    c.limit, c.requested_count, c.granted_count, c.enqueued_at,
    (c.has_other_limits and 1 or 0) + (c.is_revoked and 2 or 0))
end

-- Returns the unexpired claims in `stored`, or nil if `stored` is not a list of claims.
local function parse_claims(stored)
  if #stored % CLAIM_SIZE ~= 0 then return nil end
  local claims = {}
  for offset = 1, #stored, CLAIM_SIZE do
    local claim = parse_claim(stored, offset)
    if not claim then return nil end
    if get_claim_deadline(claim.process, claim.sequence) > now then
      claims[#claims + 1] = claim
    elseif count_permits(claim) > 0 then
      -- The expired process may have used every token of its last grant.
      last_token = max(last_token, claim.token + TOKENS_PER_GRANT)
    end
  end
  return claims
end

-- Queues a write or a delete of the field `digest`, unless its `stored` value is unchanged.
local function store_claims(digest, claims, stored)
  work_budget = work_budget - 2 - #stored / CLAIM_SIZE
  local packed = {}
  for i = 1, #claims do packed[i] = pack_claim(claims[i]) end
  local value = table.concat(packed)
  if value == stored then return end
  if #claims > 0 then
    pending_writes[#pending_writes + 1], pending_writes[#pending_writes + 2] = digest, value
  else
    pending_deletes[#pending_deletes + 1] = digest
  end
end

-- Returns the number of holders and their smallest limit, over the claims that pass `filter`.
local function count_holders(claims, filter)
  local holder_count, min_limit = 0, math.huge
  for i = 1, #claims do
    local claim = claims[i]
    if not filter or filter(claim) then
      holder_count = holder_count + count_permits(claim)
      if claim.held_count > 0 then min_limit = min(min_limit, claim.held_limit) end
      if claim.granted_count > 0 then min_limit = min(min_limit, claim.limit) end
    end
  end
  return holder_count, min_limit
end

-- Whether the claim's process has waiters that no grant covers.
local function has_waiters(claim)
  return claim.granted_count < claim.requested_count or claim.has_other_limits
end

local function pack_grant(claims, claim)
  local reuse_until = now + REUSE_WINDOW
  for i = 1, #claims do
    local other = claims[i]
    if other ~= claim and has_waiters(other) then
      reuse_until = min(reuse_until, other.enqueued_at + ORDER_TOLERANCE)
      break
    end
  end
  return pack(GRANT, claim.permit_request_id, claim.granted_count, claim.token,
    max(0, reuse_until - claim.enqueued_at))
end

-- Grants permits in FIFO order. Notifies each process but `reply_recipient`, which gets an outcome.
local function grant_permits(digest, claims, reply_recipient)
  if now < grace_until then return end
  local holder_count, min_limit = count_holders(claims)
  local granted = {}
  for i = 1, #claims do
    local claim = claims[i]
    if claim.requested_count > 0 and claim.granted_count == 0 then
      min_limit = min(min_limit, claim.limit)
      if holder_count >= min_limit then break end
      claim.granted_count, claim.token =
        min(claim.requested_count, min_limit - holder_count), last_token
      holder_count = holder_count + claim.granted_count
      if claim.process ~= reply_recipient then granted[#granted + 1] = claim end
    end
    -- This process's next waiter may be older than the later claims, so they wait for its update.
    if has_waiters(claim) then break end
  end
  for i = 1, #granted do
    notify_process(granted[i].process, digest .. pack_grant(claims, granted[i]))
  end
end
