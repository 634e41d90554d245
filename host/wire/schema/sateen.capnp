# The protocol between one job's processes. After a change, run `cargo xtask generate`.
@0xd3a1c5b7e9f20486;

struct Outcome(T) {
  # A refusal is an answer. An exception means that the outcome is unknown.
  union {
    done @0 :T;
    refused @1 :Refusal;
  }
}

struct Refusal {
  union {
    staleMap @0 :Void;
    invalid @1 :Text;
    fenced @2 :Text;
    failed @3 :Text;
    full @4 :Text;
  }
}

struct Bytes { value @0 :Data; }
struct Words { value @0 :Text; }

struct Frame {
  # Both fields are described in host/protocol/src/frame.rs.
  head @0 :Data;
  bulk @1 :Data;
}

interface Server {
  # Every method can be repeated safely. `sateen_protocol::Link` and `ServerService` describe them.
  # `Data` that is no bulk holds a Rust type in postcard's encoding.

  ask @0 (call :Data) -> Outcome(Bytes);  # The `Call`s of `sateen_protocol`, which carry no bulk.
  send @1 (frame :Frame) -> Outcome(Frame);  # The answer's bulk is the pulled values.

  # For other servers. The bulk is the bytes of all appends, and the head has their lengths.
  append @2 (frame :Frame) -> Outcome(Bytes);

  # For the master, which presents its epoch.
  order @3 (master :UInt64, json :Text) -> Outcome(Words);  # Its types are in src/orders.rs.
  hold @4 (master :UInt64, step :UInt64) -> Outcome(Held);
  freeze @5 (master :UInt64, step :UInt64, shards :Data, increments :Data) -> Outcome(Chilled);

  # For a ticket's holder, which cannot read the job's folder.
  findMaster @6 () -> Outcome(Words);
}

struct Held {
  step @0 :UInt64;
  hold @1 :Hold;
}

interface Hold {
  # While this capability lives, the roster closes no step beyond the held one. So a master that
  # dies cannot leave training paused.

  reach @0 (lease :Data) -> Outcome(Bytes);
}

struct Chilled { frozen @0 :Frozen; }

interface Frozen {
  # While this capability lives, some shards keep what they held when it was made.

  save @0 (folder :Data) -> Outcome(Bytes);
}

interface Master {
  # Its calls are off the data path. They are the `Call`s in src/master.rs, packed.

  ask @0 (call :Data) -> Outcome(Bytes);
  store @1 () -> Outcome(Hosted);

  # It needs the master's token.
  command @2 (json :Text, request :UInt64) -> Outcome(Words);
}

struct Hosted { store @0 :Store; }

interface Store {
  # The embedded coordination store. Its calls are the `Call`s in src/store.rs, packed.

  ask @0 (session :UInt64, call :Data) -> Outcome(Bytes);
}

interface Pod {
  # The agent in a pod on Kubernetes. Its calls are in host/control/cluster/src/kubernetes/agent/calls.rs.

  ask @0 (json :Text, data :Data) -> Outcome(Bytes);
}
