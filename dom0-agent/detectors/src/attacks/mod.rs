//! One file for each detector. docs/detectors.md gives the reason for each default.

mod bruteforce;
mod covert;
mod flood;
mod listed;
mod log;
mod pingsweep;
mod portscan;
mod slowscan;
mod spam;

use crate::Registration;

pub const ALL: &[&Registration] = &[
    &portscan::DETECTOR,
    &slowscan::DETECTOR,
    &pingsweep::DETECTOR,
    &flood::DETECTOR,
    &spam::DETECTOR,
    &bruteforce::DETECTOR,
    &listed::DETECTOR,
    &covert::DETECTOR,
    &log::DETECTOR,
];
