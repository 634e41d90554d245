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

struct Nothing {}
struct Count { value @0 :UInt64; }
struct Bytes { value @0 :Data; }
struct Words { value @0 :Text; }

struct Trainer {
  group @0 :UInt32;
  instance @1 :UInt32;
  incarnation @2 :UInt32;
}

struct Part {
  shard @0 :UInt32;
  index @1 :UInt32;
  keys @2 :UInt32;
  values @3 :UInt32;
}

enum Precision {
  float32 @0;
  float16 @1;
  bfloat16 @2;
}

struct Parcel {
  # Parts of one parameter, for one server.
  step @0 :UInt64;
  parameter @1 :UInt64;
  parts @2 :List(Part);
  precision @3 :Precision;  # Of its values, or of those that answer it.
  bulk @4 :Data;  # All keys as UInt64, then all values, little-endian. One field is one allocation.
  purpose @5 :Data;  # Of a push. Absent for gradients without a tuning.
  generation @6 :UInt64;  # Of the parameter.
}

struct Stamp {
  trainer @0 :Trainer;
  sequence @1 :UInt64;
  settled @2 :UInt64;
  step @3 :UInt64;
}

interface Server {
  # Every method can be repeated safely. They are described on the `ServerService` trait.
  # `Data` that is no bulk holds a type of the crate `sateen-model`, in postcard's encoding.

  ask @0 (call :Data) -> Outcome(Bytes);  # The `Call`s in src/server.rs, which carry no bulk.
  initialize @1 (parcel :Parcel) -> Outcome(Nothing);
  pull @2 (parcel :Parcel) -> Outcome(Bytes);  # The parts' values, one after another.
  push @3 (parcel :Parcel, stamp :Stamp) -> Outcome(Count);
  reserve @4 (parcel :Parcel, stamp :Stamp) -> Outcome(Count);

  # For other servers.
  append @5 (from :UInt64, to :UInt64, appends :Data, bytes :List(Data)) -> Outcome(Bytes);

  # For the master, which presents its epoch.
  order @6 (master :UInt64, json :Text) -> Outcome(Words);  # Its types are in src/orders.rs.
  hold @7 (master :UInt64, step :UInt64) -> Outcome(Held);
  freeze @8 (master :UInt64, step :UInt64, shards :Data, increments :Data) -> Outcome(Chilled);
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
