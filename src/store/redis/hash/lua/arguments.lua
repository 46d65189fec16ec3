-- The arguments and the reply of sync_batch.lua. src/protocol.rs defines the terms.
--
-- ARGV[1]         a BATCH. Unless the status is UNCHANGED, the length of the instance name in one
--                 byte, that name, and a MEMBER for each known member follow.
-- ARGV[2]         a CLAIM_RUN for each run of consecutive keys with the same claim
-- ARGV[3]         a WAIT_DURATION for each key: how long its first waiter has waited
-- ARGV[4 .. n-1]  the keys' digests
-- ARGV[n]         the server's run id; "" if unknown, "?" if unknown and the connection is new
--
-- The reply is one string: a REPLY, the members, the digests of the pending revocations, and the
-- outcomes. An INDEXED_OUTCOME has the index of the first key with that outcome, and applies up to
-- the next one. REPLY has the number of recorded updates. The updates after those were skipped.

local BATCH, CLAIM_RUN = '<c8I6I6I6dddddddBB', '<I2I4I4I6I4I4B'
local WAIT_DURATION, WAIT_DURATION_SIZE = '<d', 8
local REPLY, INDEXED_OUTCOME = '<BddddddBI2I4I4', '<I2c0'
local UNCHANGED, JOINING, JOIN_TIMED_OUT, RESYNCING, LEAVING = 0, 1, 2, 3, 5
local APPLIED, NEW_EPOCH, EXPIRED, JOIN_PENDING = 0, 1, 2, 3
local RECORDED, GRANTED, WAITING, REVOKED, INVALID_VALUE = 'n', 'g', 'w', 'r', 'f'

local args = ARGV
-- The `known_` values are the caller's StoreMetadata. Both ends of its expected clock are 0 if it
-- has none.
local caller, batch_sequence, session, acknowledged, lease_duration, known_epoch, known_token,
  known_longest_lease, known_version, min_clock, max_clock, pipelined_flag, status, name_offset =
  unpack_at(BATCH, args[1])
local FIRST_KEY_INDEX, last_key_index, server_id = 4, #args - 1, args[#args]
