//! The routes, by what they are about.

mod explain;
mod fleet;
mod host;
mod jails;
mod lookup;
mod records;
mod rules;
mod tokens;
mod vms;

pub use self::host::status_of;
pub use self::jails::jails_of;
use crate::Routes;

pub fn all() -> [Routes; 9] {
    [
        vms::routes(),
        explain::routes(),
        rules::routes(),
        records::routes(),
        lookup::routes(),
        host::routes(),
        fleet::routes(),
        tokens::routes(),
        jails::routes(),
    ]
}
