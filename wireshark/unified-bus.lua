-- Wireshark dissector for Unified Bus (UB) over UDP port 4792. The display filter is `ub`.
--
--   tshark -X lua_script:wireshark/unified-bus.lua -r capture.pcap -O ub
--
-- Add `-d udp.port==PORT,ub` for another port. To load it always, copy it to ~/.local/lib/wireshark/plugins/.
-- Comments that start with "Choice" mark where the format is open and this follows the project's convention.

local PORT, ICRC_BYTES, UDP_BYTES = 4792, 4, 8
local UNRELIABLE, RELIABLE, SEND = 0, 1, 0x00 -- two transport opcodes and a transaction opcode

local ub = Proto("ub", "Unified Bus")
local malformed = ProtoExpert.new("ub.malformed", "Malformed packet", expert.group.MALFORMED, expert.severity.ERROR)
local bad_icrc = ProtoExpert.new("ub.bad_icrc", "Bad ICRC", expert.group.CHECKSUM, expert.severity.ERROR)
ub.experts = { malformed, bad_icrc }

local PACKETS = { -- name, then the headers that follow the transport header
    [0] = { "Unreliable data" }, [1] = { "Reliable data" }, [2] = { "TPACK" }, [3] = { "TPACK-CC", "CETPH" },
    [5] = { "TPSACK", "SAETPH" }, [6] = { "TPSACK-CC", "CETPH", "SAETPH" }, [8] = { "CNP", "CNPH" },
    [0x7a] = { "Extension" }, -- Choice: a reserved opcode, between two anyrdma ends that have agreed on it
}

-- Choice: Reads and their responses always have an OFSTETAH, and nothing has a TAIDETAH.
local OPERATIONS = { -- name, then the headers that no flag announces; `body` is what the payload holds
    [0x00] = { "Send", "OFSTETAH", body = "data" },
    [0x01] = { "Send with immediate", "OFSTETAH", "IMMETAH", body = "data" },
    [0x03] = { "Write", "MAETAH", body = "data" },
    [0x04] = { "Write with immediate", "MAETAH", "IMMETAH", body = "data" },
    [0x05] = { "Write with notify", "MAETAH", "NTFETAH", body = "data" },
    [0x06] = { "Read", "OFSTETAH", "MAETAH" },
    [0x10] = { "Management", body = "data" },
    [0x11] = { "TAACK", response = true },
    [0x12] = { "Read response", "OFSTETAH", response = true, body = "data" },
    [0x13] = { "Atomic response", response = true, body = "old value" },
    [0x14] = { "Write with byte enables", "MAETAH", enables = true, body = "data" },
    [0x15] = { "Prefetch", "MAETAH" },
    [0x17] = { "Writeback", "MAETAH", body = "data" },
    [0x18] = { "Writeback with byte enables", "MAETAH", enables = true, body = "data" },
}
for code = 0x07, 0x0f do OPERATIONS[code] = { ("Atomic 0x%02x"):format(code), "MAETAH", body = "operands" } end

local function names(opcodes)
    local list = {}
    for code, entry in pairs(opcodes) do list[code] = entry[1] end
    return list
end

local NLP = { [0] = "Transaction header", [1] = "Partition and EIDs", [3] = "Encryption header" }
local TP_STATUS = { [0] = "Success", "Receiver not ready", "Page fault", "Error", [5] = "Carries a TAACK" }
local TA_STATUS = { [0] = "Success", "Receiver not ready", "Page fault", "Error", [5] = "Accepted, not yet in memory" }
local ERRORS = { "Unsupported request", "Remote abort" }
-- Pairs of RSPST and RSPINFO with a meaning of their own. Choice: 1/0 in an ATAH.
local TP_DETAIL = { [3] = { [0] = "PSN error", ERRORS[1], ERRORS[2] },
    [5] = { [0] = "TAACK: retry needed", "TAACK: fatal", "TAACK: success" } }
local TA_DETAIL = { [1] = { [0] = "Came before its turn" }, [3] = ERRORS }
local ORDER = { [0] = "None", "Relaxed", "Strong", "Reserved" }
local INITIATOR = { [0] = "RCID", "RCID", "Sequence context" }
local TARGET = { [0] = "Queue", "Queue", "Group" }
local SETUP_KIND = { "request", "accept", "busy", "restarted", "reset", "mismatch" }

local F = {} -- every field, by its filter name without "ub."
for name, spec in pairs {
    ["sack.bitmap"] = { "bytes", "Bitmap" }, ["sack.bits"] = { "string", "Bits set" },
    ["ta.byte_enables"] = { "bytes", "Byte enables" }, ["ta.old_value"] = { "uint64", "Old value" },
    ["ta.operand1"] = { "uint64", "First operand" }, ["ta.operand2"] = { "uint64", "Second operand" },
    payload = { "bytes", "Payload" }, payload_length = { "uint32", "Payload length" },
    icrc = { "uint32", "ICRC" }, icrc_ok = { "uint8", "ICRC correct" },
} do F[name] = ProtoField[spec[1]]("ub." .. name, spec[2]) end

-- Lays out a big-endian header from its top bit down. An entry is {name, bits, label, value names} or a count of
-- reserved bits. A name that two headers share must sit at the same bits of its bytes in both.
local function header(title, entries)
    local layout, at = { title = title }, 0
    for _, entry in ipairs(entries) do
        local bits = type(entry) == "table" and entry[2] or entry
        if type(entry) == "table" then
            local name, label, values, skip = entry[1], entry[3], entry[4], at % 8
            local bytes = math.ceil((skip + bits) / 8)
            local mask = bits < bytes * 8 and bit.lshift(bit.lshift(1, bits) - 1, bytes * 8 - skip - bits) or nil
            F[name] = F[name] or bits == 128 and ProtoField.ipv6("ub." .. name, label)
                or ProtoField["uint" .. bytes * 8]("ub." .. name, label, base.DEC, values, mask)
            layout[#layout + 1] = { name = name, offset = math.floor(at / 8), bytes = bytes, skip = skip, bits = bits }
        end
        at = at + bits
    end
    layout.bytes = math.floor(at / 8)
    return layout
end

local H = {}
H.RTPH = header("Reliable transport header", {
    { "last", 1, "Last packet" }, { "opcode", 7, "Opcode", names(PACKETS) },
    { "version", 2, "Version" }, { "pad", 2, "Pad bytes" }, { "nlp", 4, "Next layer", NLP },
    { "src_tpn", 24, "Source TPN" }, { "dst_tpn", 24, "Destination TPN" },
    { "ack_request", 1, "Acknowledgement requested" }, { "dummy", 1, "Dummy" }, 6, { "psn", 24, "PSN" },
    { "rspst", 3, "Status", TP_STATUS }, { "rspinfo", 5, "Status detail" }, { "msn", 24, "MSN" } })
H.UTPH = header("Unreliable transport header", {
    1, { "opcode", 7 }, { "version", 2 }, { "pad", 2 }, { "nlp", 4 }, 112 })
H.SAETPH = header("Selective acknowledgement", {
    5, { "sack.size", 3, "Bitmap size", { [0] = "64 bits", "128 bits", "256 bits", "512 bits", "1024 bits" } },
    { "sack.max_psn", 24, "Highest PSN received" } })
-- Choice: two plain words, since only the channel's ends know which congestion scheme the second belongs to.
H.CETPH = header("Congestion feedback", { { "cc.ack_seq", 32, "Data received" }, { "cc.feedback", 32, "Feedback" } })
H.CNPH = header("Congestion notification", {
    { "cnp.ecn", 2, "Congestion", { [0] = "None", "Light", [3] = "Severe" } }, { "cnp.last_hop", 1, "Last hop" }, 125 })
H.UPIH = header("Partition and entities", {
    8, { "partition", 24, "Partition" }, { "src_eid", 128, "Source EID" }, { "dst_eid", 128, "Destination EID" } })
H.BTAH = header("Transaction request", {
    { "ta.opcode", 8, "Opcode", names(OPERATIONS) }, { "ta.version", 2, "Version" },
    { "ta.environment", 2, "Environment", { "Ordinary", [3] = "Trusted" } }, { "ta.has_token", 1, "Token present" },
    { "ta.poison", 1, "Poison" }, 1, { "ta.has_vendor", 1, "Vendor word present" }, { "ta.tassn", 16, "TASSN" },
    { "ta.no_taack", 1, "No TAACK" }, { "ta.complete_in_order", 1, "Complete in order" },
    { "ta.order", 2, "Order", ORDER }, { "ta.has_target", 1, "Target present" }, { "ta.event", 1, "Completion event" },
    { "ta.retry", 1, "Retry" }, { "ta.alloc", 1, "Alloc" }, 1, { "ta.exclusive", 1, "Exclusive" },
    { "ta.initiator_type", 2, "Initiator type", INITIATOR }, { "ta.initiator", 20, "Initiator" } })
H.ATAH = header("Transaction response", {
    { "ta.opcode", 8 }, { "ta.version", 2 }, 2, { "ta.sv", 1, "SV" }, { "ta.poison", 1 }, 2, { "ta.tassn", 16 },
    { "ta.rspst", 3, "Status", TA_STATUS }, { "ta.rspinfo", 5, "Status detail" },
    2, { "ta.initiator_type", 2 }, { "ta.initiator", 20 } })
H.UDETAH = header("Vendor", { { "ta.vendor", 32, "Vendor word" } })
H.MTETAH = header("Message target", {
    { "ta.hint", 8, "Hint" }, 2, { "ta.target_type", 2, "Target type", TARGET }, { "ta.target", 20, "Target" } })
H.OFSTETAH = header("Offset", { 8, { "ta.offset", 24, "Offset (KiB)" } })
H.MAETAH = header("Memory access", {
    { "ta.address", 64, "Address" }, 4, { "ta.token_id", 20, "Token ID" }, 8, { "ta.length", 32, "Length" } })
H.IMMETAH = header("Immediate", {
    { "ta.immediate", 64, "Immediate" }, { "ta.jetty_token", 32, "Jetty token" },
    { "ta.message_length", 32, "Message length" } })
H.NTFETAH = header("Notify", {
    { "ta.notify_address", 64, "Address" }, 4, { "ta.notify_token_id", 20, "Token ID" }, 8,
    { "ta.notify_token", 32, "Token" }, { "ta.notify_value", 64, "Value" } })
H.TVETAH = header("Token", { { "ta.token", 32, "Token" } })
-- Choice: channel set-up is the project's own message, sent unreliably to jetty 0. It starts with a magic word.
local SETUP_MAGIC = "anyU"
H.SETUP = header("Channel set-up", {
    32, { "setup.kind", 8, "Kind", SETUP_KIND }, { "setup.src_tpn", 24, "Source TPN" },
    8, { "setup.dst_tpn", 24, "Destination TPN" }, 8, { "setup.echo_psn", 24, "Echo PSN" } })
H.TERMS = header("Channel parameters", {
    8, { "setup.first_psn", 24, "First PSN" }, { "setup.mtu", 16, "MTU" }, { "setup.window", 16, "Window" },
    { "setup.member", 8, "Member" }, { "setup.tag_type", 16, "Tag EtherType" },
    4, { "setup.tags", 1, "Sends tags" }, { "setup.has_offer", 1, "Extension offered" },
    { "setup.reorders", 1, "Reorders" }, { "setup.selective", 1, "Selective" },
    { "setup.patience", 32, "Patience (ms)" }, { "setup.hold", 32, "Hold (ms)" } })
ub.fields = F

-- Abandons the packet as malformed unless the condition holds.
local function check(condition, problem, ...)
    if not condition then error({ problem = problem:format(...) }) end
end

-- `p` is the packet in hand: its tvb and tree, the cursor `at`, the `limit` it may reach and the values `v` so far.
local function take(p, bytes, title)
    check(p.at + bytes <= p.limit, "%s: packet too short", title)
    check(p.at + bytes <= p.tvb:len(), "%s: capture cut short", title)
    p.at = p.at + bytes
    return p.tvb(p.at - bytes, bytes)
end

local function read(p, layout)
    local range = take(p, layout.bytes, layout.title)
    local tree = p.tree:add(range, layout.title)
    for _, field in ipairs(layout) do
        local part = range:range(field.offset, field.bytes)
        tree:add(F[field.name], part)
        if field.bits <= 32 then p.v[field.name] = part:bitfield(field.skip, field.bits) end
        if field.bits == 64 then p.v[field.name] = "0x" .. part:uint64():tohex():gsub("^0+(.)", "%1") end
    end
    return tree
end

-- Choice: bit i is in byte i / 8 under mask 1 << (i % 8). The set bits are listed as runs, such as "1-3,7".
local function read_bitmap(p, tree)
    check(p.v["sack.size"] <= 4, "Reserved bitmap size %d", p.v["sack.size"])
    local range = take(p, bit.lshift(8, p.v["sack.size"]), "Bitmap")
    local runs, first, bits = {}, nil, range:len() * 8
    for i = 0, bits do
        if i < bits and range:bitfield(bit.bxor(i, 7), 1) == 1 then
            first = first or i
        elseif first then
            runs[#runs + 1] = first == i - 1 and first or ("%d-%d"):format(first, i - 1)
            first = nil
        end
    end
    tree:set_len(H.SAETPH.bytes + range:len())
    tree:add(F["sack.bitmap"], range)
    tree:add(F["sack.bits"], range, table.concat(runs, ",")):set_generated()
end

local function read_transaction(p)
    local v, code = p.v, take(p, 1, "Transaction header"):uint()
    p.at = p.at - 1
    local operation = OPERATIONS[code]
    read(p, operation and operation.response and H.ATAH or H.BTAH)
    check(operation, "Reserved transaction opcode 0x%02x", code)
    p.name = operation[1]
    check(v["ta.version"] == 0, "Unknown transaction version %d", v["ta.version"])
    if v["ta.has_vendor"] == 1 then read(p, H.UDETAH) end
    if v["ta.has_target"] == 1 then read(p, H.MTETAH) end
    for i = 2, #operation do read(p, H[operation[i]]) end
    if v["ta.has_token"] == 1 then read(p, H.TVETAH) end
    if operation.enables then -- Choice: the smallest of 8, 16, ... 128 bytes with a bit for each byte of Length.
        local bytes = 8
        while bytes < 128 and bytes * 8 < v["ta.length"] do bytes = bytes * 2 end
        p.tree:add(F["ta.byte_enables"], take(p, bytes, "Byte enables"))
    end
    return operation.body
end

-- Reads every header, and returns what the payload holds: nil if there must be none.
local function read_headers(p)
    local v, code = p.v, p.tvb:len() > 0 and p.tvb(0, 1):uint()
    read(p, code == UNRELIABLE and H.UTPH or H.RTPH)
    local packet = PACKETS[v.opcode]
    check(packet and not (v.opcode == UNRELIABLE and v.last), "Reserved opcode byte 0x%02x", code)
    p.name = v.rspst == 3 and v.rspinfo == 0 and packet[1]:gsub("TPACK", "TPNAK") or packet[1]
    check(v.version == 0, "Unknown transport version %d", v.version)
    p.limit = p.limit - v.pad
    for i = 2, #packet do
        local tree = read(p, H[packet[i]])
        if packet[i] == "SAETPH" then read_bitmap(p, tree) end
    end
    -- Choice: the extension's messages are a payload, also behind an acknowledgement's headers.
    if v.opcode > RELIABLE then return packet[1] ~= "CNP" and "data" or nil end
    check(NLP[v.nlp], "Reserved next layer %d", v.nlp)
    if v.nlp == 1 then read(p, H.UPIH) end
    if v.dummy == 1 or v.nlp == 3 then -- Choice: a dummy has no transaction header.
        p.name = v.dummy == 1 and "Dummy" or "Encrypted"
        return "data"
    end
    return read_transaction(p)
end

local function read_payload(p, body)
    local v, length = p.v, p.limit - p.at
    check(length >= 0, "No room for %d bytes of pad", v.pad)
    v.payload_length = length > 0 and length or nil
    p.tree:add(F.payload_length, length):set_generated()
    check(p.size % 4 == 0, "Length is not a multiple of 4")
    check(p.size == p.tvb:reported_len(), "Shorter than its UDP length")
    check(body or length == 0, "Unexpected payload")
    local captured = math.min(length, p.tvb:len() - p.at)
    if captured == 0 then return end
    p.tree:add(F.payload, p.tvb(p.at, captured))
    if captured < length then return end
    -- Choice: atomic operands are little-endian and the value returned is big-endian. Wider ones stay plain payload.
    if body == "operands" and length % 2 == 0 and length <= 16 then
        for i = 1, 2 do p.tree:add_le(F["ta.operand" .. i], take(p, math.floor(length / 2), "Operand")) end
    elseif body == "old value" and length <= 8 then
        p.tree:add(F["ta.old_value"], take(p, length, "Old value"))
    elseif v.opcode == UNRELIABLE and v.nlp == 1 and v["ta.opcode"] == SEND and v["ta.target"] == 0
        and length >= #SETUP_MAGIC and p.tvb:raw(p.at, #SETUP_MAGIC) == SETUP_MAGIC then
        read(p, H.SETUP)
        local kind = v["setup.kind"]
        check(SETUP_KIND[kind], "Unknown set-up kind %d", kind)
        p.name = "Set-up " .. SETUP_KIND[kind]
        if kind <= 2 then read(p, H.TERMS) end
    end
end

local CRC_TABLE = {}
for byte = 0, 255 do
    local crc = byte
    for _ = 1, 8 do crc = bit.bxor(bit.rshift(crc, 1), crc % 2 == 1 and 0xedb88320 or 0) end
    CRC_TABLE[byte] = crc
end

-- Extends a CRC-32 over `bytes`, after setting the bits that `ones` gives for an offset.
local function crc32(crc, bytes, ones)
    for i = 1, #bytes do
        local byte = bit.bor(bytes:byte(i), ones[i - 1] or 0)
        crc = bit.bxor(bit.rshift(crc, 8), CRC_TABLE[bit.band(bit.bxor(crc, byte), 0xff)])
    end
    return crc
end

local IP_VERSIONS = {
    [Field.new("ip")] = { [1] = 0xff, [8] = 0xff, [10] = 0xff, [11] = 0xff }, -- ToS, TTL, checksum
    [Field.new("ipv6")] = { [0] = 0x0f, 0xff, 0xff, 0xff, [7] = 0xff }, -- traffic class, flow label, hop limit
}
local udp_headers, UDP_CHECKSUM = Field.new("udp"), { [6] = 0xff, [7] = 0xff }

-- The ICRC of a whole datagram, or nil unless an IP header lies right before it (not so after reassembly).
local function expected_icrc(tvb, udp)
    for ip_headers, ones in pairs(IP_VERSIONS) do
        for _, ip in ipairs { ip_headers() } do
            if ip.offset + ip.len == udp.offset then
                local crc = crc32(crc32(-1, ip.range:bytes():raw(), ones), udp.range:bytes():raw(), UDP_CHECKSUM)
                return bit.bnot(crc32(crc, tvb:raw(0, tvb:len() - ICRC_BYTES), {})) % 0x100000000
            end
        end
    end
end

-- Choice: the trailer is least significant byte first. Returns true if it is known to be wrong.
local function read_icrc(tvb, tree, udp, size)
    if tvb:len() ~= size or size < H.RTPH.bytes + ICRC_BYTES then return false end
    local range, expected = tvb(size - ICRC_BYTES, ICRC_BYTES), udp and expected_icrc(tvb, udp)
    local item = tree:add_le(F.icrc, range)
    if not expected then return false end
    local wrong = range:le_uint() ~= expected
    tree:add(F.icrc_ok, range, wrong and 0 or 1):set_generated()
    if wrong then item:add_proto_expert_info(bad_icrc, ("Bad ICRC, should be %d"):format(expected)) end
    return wrong
end

local SUMMARY = { -- each is shown if the packet has the field
    { "src_tpn", "TPN %s" }, { "dst_tpn", "> %s" }, { "psn", "PSN=%s" }, { "sack.max_psn", "MaxPSN=%s" },
    { "setup.src_tpn", "TPN %s" }, { "setup.dst_tpn", "> %s" }, { "ta.tassn", "TASSN=%s" }, { "ta.target", "Jetty=%s" },
    { "ta.address", "Addr=%s" }, { "ta.length", "Len=%s" }, { "ta.offset", "Offset=%sK" }, { "ta.immediate", "Imm=%s" },
    { "payload_length", "Payload=%s" },
}
local FLAGS = { { "last", "Last" }, { "ack_request", "AckReq" }, { "ta.retry", "Retry" } }

local function status(code, detail, codes, details)
    if code and code ~= 0 then return (details[code] or {})[detail] or codes[code] or "Status " .. code end
end

local function summary(p, problem, wrong_icrc)
    local v, words, notes = p.v, { p.name }, {}
    for _, item in ipairs(SUMMARY) do words[#words + 1] = v[item[1]] and item[2]:format(v[item[1]]) end
    for _, flag in ipairs(FLAGS) do notes[#notes + 1] = v[flag[1]] == 1 and flag[2] or nil end
    notes[#notes + 1] = status(v.rspst, v.rspinfo, TP_STATUS, TP_DETAIL)
    notes[#notes + 1] = status(v["ta.rspst"], v["ta.rspinfo"], TA_STATUS, TA_DETAIL)
    notes[#notes + 1] = problem and "Malformed: " .. problem
    notes[#notes + 1] = wrong_icrc and "Bad ICRC" or nil
    if #notes > 0 then words[#words + 1] = "[" .. table.concat(notes, ", ") .. "]" end
    return table.concat(words, " ")
end

function ub.dissector(tvb, pinfo, root)
    local udp = table.remove { udp_headers() } -- the innermost, if this came through a tunnel
    if udp and udp.offset + UDP_BYTES ~= tvb:offset() then udp = nil end
    local size = math.max(tvb:reported_len(), udp and udp.range:range(4, 2):uint() - UDP_BYTES or 0)
    local p = { tvb = tvb, tree = root:add(ub, tvb()), size = size, at = 0, limit = size - ICRC_BYTES, v = {} }
    local _, failure = pcall(function() read_payload(p, read_headers(p)) end)
    if type(failure) == "string" then error(failure, 0) end -- a bug here, not in the packet
    if failure then p.tree:add_proto_expert_info(malformed, failure.problem) end
    pinfo.cols.protocol = "UB"
    pinfo.cols.info = summary(p, failure and failure.problem, read_icrc(tvb, p.tree, udp, size))
    return tvb:len()
end

DissectorTable.get("udp.port"):add(PORT, ub)

-- The tag before the IP header. For another EtherType, add `-d ethertype==TYPE,ub_tag`.
local TAG_TYPE, TAG_BYTES = 0x88b5, 8 -- the bytes after its own EtherType, up to and with the next
local tag, cci = Proto("ub_tag", "Unified Bus tag"), ProtoField.uint16("ub_tag.cci", "Congestion field")
local ethertypes = DissectorTable.get("ethertype")
local bits = { -- C-AQM's
    ProtoField.bool("ub_tag.enable", "Enable", 16, nil, 0x0400),
    ProtoField.bool("ub_tag.congested", "Congested (a veto)", 16, nil, 0x0200),
    ProtoField.bool("ub_tag.increase", "Increase", 16, nil, 0x0100),
    ProtoField.uint16("ub_tag.hint", "Hint", base.DEC, nil, 0x00ff),
}
tag.fields = { cci, bits[1], bits[2], bits[3], bits[4] }

function tag.dissector(tvb, pinfo, root)
    local inner = tvb:len() > TAG_BYTES and tvb(TAG_BYTES - 2, 2):uint()
    if inner ~= 0x0800 and inner ~= 0x86dd then return 0 end
    local field = root:add(tag, tvb(0, TAG_BYTES)):add(cci, tvb(0, 2))
    for _, bit in ipairs(bits) do field:add(bit, tvb(0, 2)) end
    return TAG_BYTES + ethertypes:try(inner, tvb(TAG_BYTES):tvb(), pinfo, root)
end

ethertypes:add(TAG_TYPE, tag)
