//! Every timer of the protocol. Those that depend on each other are checked when this file is compiled.
//!
//! `docs/protocol.md` describes what they are for.

use std::time::Duration;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// A wait that doubles each time it runs out.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub first: Duration,
    pub longest: Duration,
}

impl Backoff {
    /// The wait that follows `last`. After zero comes the first.
    pub fn after(self, last: Duration) -> Duration {
        (last * 2).clamp(self.first, self.longest)
    }
}

// Both nodes.

/// How often a core is told that time has passed.
pub const TICK: Duration = millis(50);
/// Two clocks agree if they are no further apart than this.
pub const CLOCK_SKEW_MAX: Duration = seconds(300);
/// A peer that has not answered a request for missing entries is asked again after this long.
pub const FETCH_WAIT: Duration = seconds(1);
/// A case that has not moved for this long is signed.
pub const SIGN_WHEN_QUIET_FOR: Duration = millis(50);
/// A case that keeps moving is signed after this long.
pub const SIGN_WHEN_BUSY_FOR: Duration = millis(400);
/// A case that may not be signed yet is looked at again after this long.
pub const SIGNING_RETRY: Duration = millis(500);

// Connections.

/// For connecting, and for each step of the handshake.
pub const DIAL_TIMEOUT: Duration = seconds(3);
/// Between attempts to connect. Each wait is stretched at random, to up to twice its length.
pub const REDIAL: Backoff = Backoff { first: millis(25), longest: millis(500) };
/// A name's next address is tried beside one that has not answered for this long.
pub const NEXT_ADDRESS_WAIT: Duration = millis(500);
/// Before a gossip stream that has broken is opened again.
pub const REOPEN_GOSSIP: Backoff = Backoff { first: millis(250), longest: seconds(2) };
/// A connection that has been silent for this long is pinged.
pub const KEEPALIVE: Duration = seconds(15);
/// A caller gives up a connection that has brought no byte for this long, and a node one whose bytes are not taken. A
/// ping's answer may wait behind data, so that is not what counts.
pub const SILENCE_MAX: Duration = seconds(30);
/// All that can be on its way at once has arrived within this time, even on the slowest link.
pub const TRANSFER_MAX: Duration = seconds(900);

/// How long this many bytes take on the slowest link that is supported: 128 kbit/s, less the protocols' share.
pub const fn on_slowest_link(bytes: usize) -> Duration {
    millis(bytes as u64 / 12)
}

// The manager's end of a link.

/// Entries that were sent count as lost once the replica has stood still for this long.
pub const RESEND: Backoff = Backoff { first: seconds(2), longest: seconds(600) };
/// A seed is sent again until the replica acknowledges it, since a replica that lacks the case cannot ask for it.
pub const RESEND_SEED: Backoff = Backoff { first: seconds(30), longest: seconds(600) };
/// A lost last entry leaves no gap to notice, so a replica that has not acknowledged it is asked, ever more rarely.
pub const PROMPT: Backoff = Backoff { first: seconds(5), longest: seconds(600) };
/// A replica is told that the manager serves nobody once its link has waited this long for the gate.
pub const GATE_PATIENCE: Duration = seconds(2);
/// A node that has had no link for this long is forgotten.
pub const NODE_MEMORY: Duration = seconds(30 * 86_400);
/// A node is re-seeded in one case at most this often.
pub const RESEED_INTERVAL: Duration = seconds(30);
/// A link that was full counts as backed up for this long. What it says meanwhile may be old.
pub const BACKED_UP_FOR: Duration = seconds(10);
/// How long a replica may pause in its opening Reads before it is sent the cases that it has not named.
pub const GREETING_PAUSE_MAX: Duration = seconds(10);
/// How often a link gets the manager's clock and a head token, whatever goes on. So their timing says nothing.
pub const HEARTBEAT_INTERVAL: Duration = seconds(5);

// The replica's end of a link.

/// Progress is acknowledged this long after it began, so a busy case costs two Reads a second.
pub const ACKNOWLEDGE_DELAY: Duration = millis(500);
/// A Read is repeated, ever more rarely, until the manager has answered that the replica is at the tail.
pub const REPEAT_READ: Backoff = Backoff { first: seconds(5), longest: seconds(3600) };
/// Between the Rejects for one gap.
pub const REJECT: Backoff = Backoff { first: millis(2100), longest: seconds(60) };
/// A gap that nothing has shown for this long may have come from a false entry, and is forgotten.
pub const GAP_MEMORY: Duration = seconds(600);
/// A link that has brought no byte for this long is dialled again.
pub const LINK_SILENCE_MAX: Duration = seconds(12);
/// While a caller waits for a manager that has been silent for this long, the replica tries its next one.
pub const NEXT_MANAGER_WAIT: Duration = seconds(3);
/// A write is given up after this long with neither its answer nor data on the link, besides the time that it takes to
/// send.
pub const ANSWER_WAIT_MAX: Duration = seconds(30);

// A manager's start, and its clock.

/// A replica that is up has dialled again within this time.
pub const REDIAL_WAIT: Duration = seconds(5);
/// The first witness to vouch may be a liar that has dialled just before the others. They get this long to disprove it.
pub const REBUTTAL_WAIT: Duration = seconds(4);
/// Within this time of a database's return, every manager has found it again, and every replica its manager. No dial
/// has to time out, since managers refuse at once while it is away.
pub const FAILOVER_WAIT: Duration = seconds(2);
/// A witness that has had no link for this long, while another had one, is a witness no more.
pub const ABSENCE_MAX: Duration = seconds(3600);
/// Nodes on one machine share one clock, and agree on its every blip. So a jump must last this long to be believed.
pub const JUMP_LASTS: Duration = seconds(10);
/// With no witness to ask, a jump must last this long.
pub const UNWITNESSED_JUMP_LASTS: Duration = seconds(600);

const _: () = {
    let longest_redial = 2 * REDIAL.longest.as_millis();
    // A repeated Reject must find that the manager counts what was in flight as lost.
    assert!(REJECT.first.as_millis() > RESEND.first.as_millis());
    // A healthy replica acknowledges before anything is sent to it again.
    assert!(ACKNOWLEDGE_DELAY.as_millis() + TICK.as_millis() < RESEND.first.as_millis());
    // A gap is asked about several times before it is forgotten.
    assert!(2 * REJECT.longest.as_millis() < GAP_MEMORY.as_millis());
    // A witness is not passed over because its last dial had to time out.
    assert!(DIAL_TIMEOUT.as_millis() + longest_redial <= REBUTTAL_WAIT.as_millis());
    assert!(REBUTTAL_WAIT.as_millis() <= REDIAL_WAIT.as_millis());
    assert!(2 * longest_redial <= FAILOVER_WAIT.as_millis());
    // A proxy that answers a ping must not pass for the manager behind it.
    assert!(2 * HEARTBEAT_INTERVAL.as_millis() < LINK_SILENCE_MAX.as_millis());
    assert!(LINK_SILENCE_MAX.as_millis() < KEEPALIVE.as_millis());
    // Every witness states its clock again while a jump is being doubted.
    assert!(HEARTBEAT_INTERVAL.as_millis() < JUMP_LASTS.as_millis());
};
