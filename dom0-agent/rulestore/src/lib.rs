//! Rules, VMs' settings, pauses and tokens, on the host's disk or in etcd.
//!
//! [`RuleStore`] is what a command works on. [`Stores`] has both kinds, and knows which one holds.

mod changes;
mod directory;
pub mod fleet;
mod host_db;
mod in_force;
mod keys;
mod lone;
mod pauses;
mod replica;
mod rules;
mod settings;
mod store;
mod tokens;

pub use self::changes::{Added, Adding, Reach, export};
pub use self::directory::Directory;
pub use self::fleet::Fleet;
pub use self::host_db::{FORMATS as HOST_DB_FORMATS, HostDb, StoredBans};
pub use self::in_force::{InForce, LocalVm, LocalVms, RuleHistory};
pub use self::pauses::{Paused, Pauses};
pub use self::replica::{Edit, FORMAT as FLEET_DB_FORMAT, Replica};
pub use self::rules::{RuleTables, Rules};
pub use self::store::{RuleStore, Stores};
pub use self::tokens::{Bearer, Token};

fn random<const BYTES: usize>() -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    openssl::rand::rand_bytes(&mut bytes).expect("the kernel gives random numbers");
    bytes
}

fn random_hex<const BYTES: usize>() -> String {
    hex::encode(random::<BYTES>())
}
