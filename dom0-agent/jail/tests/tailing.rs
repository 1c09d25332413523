use std::fs::{self, File};
use std::io::Write;
use std::time::{Duration, Instant, SystemTime};

use tempfile::TempDir;
use xfilter_jail::{Clock, Pace, Tail};

const NOW: u64 = 1_800_000_000;
const LAST_WEEK: u64 = NOW - 7 * 24 * 3600;
/// More than is remembered.
const LARGE: usize = 40_000;

type Line = fn(usize) -> String;

fn dateless(n: usize) -> String {
    format!("sshd: wrong password for root from 10.0.{}.{}\n", n / 256, n % 256)
}

fn dated(n: usize) -> String {
    format!("{} {}", LAST_WEEK + n as u64, dateless(n))
}

fn alike(_: usize) -> String {
    dateless(0)
}

fn time(secs: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(secs)
}

#[derive(Clone, Copy, Debug)]
enum Way {
    InPlace,
    Replaced,
}

struct Log {
    folder: TempDir,
    tail: Tail,
    clock: Clock,
}

impl Log {
    fn with(lines: &[String]) -> Self {
        let (folder, text) = (TempDir::new().unwrap(), lines.concat());
        let path = folder.path().join("log");
        fs::write(&path, &text).unwrap();
        let read_date = |text: &str| text.parse().ok().map(time);
        let clock = Clock { now: Instant::now(), wall: time(NOW), read_date };
        let tail = Tail::new(File::open(path).unwrap(), text.len() as u64).unwrap();
        Self { folder, tail, clock }
    }

    /// Returns what is read meanwhile.
    fn wait(&mut self, millis: u64) -> String {
        let mut read = Vec::new();
        for _ in 0..millis / 50 {
            let mut take = |line: Option<&[u8]>| read.extend([line.unwrap(), b"\n"].concat());
            while self.tail.read(self.clock, &mut take).unwrap() == Pace::AtOnce {}
            self.clock.now += Duration::from_millis(50);
        }
        String::from_utf8(read).unwrap()
    }

    /// Returns what is read within a quarter of a second.
    fn append(&mut self, text: impl AsRef<[u8]>) -> String {
        let file = File::options().append(true).open(self.folder.path().join("log"));
        file.unwrap().write_all(text.as_ref()).unwrap();
        self.wait(250)
    }

    fn empty(&mut self, way: Way) {
        let path = self.folder.path().join("log");
        if let Way::Replaced = way {
            fs::remove_file(&path).unwrap();
        }
        fs::write(&path, "").unwrap();
        if let Way::Replaced = way {
            self.tail = self.tail.successor(File::open(path).unwrap(), 0, self.clock);
        }
        assert_eq!(self.wait(1000), "");
    }

    /// Returns how many lines are read. The chunks end in the middle of lines.
    fn rewrite(&mut self, way: Way, lines: &[String], chunks: usize) -> usize {
        self.empty(way);
        let text = lines.concat();
        let chunks = text.as_bytes().chunks(text.len().div_ceil(chunks));
        chunks.map(|chunk| (self.append(chunk) + &self.wait(1500)).lines().count()).sum()
    }

    fn assert_counts_once(&mut self, text: &str) {
        assert_eq!((self.append(text), self.wait(5000)), (text.into(), String::new()));
    }
}

fn lines(line: Line, count: usize) -> Vec<String> {
    (0..count).map(line).collect()
}

fn new_line() -> String {
    format!("{NOW} refused 192.0.2.1\n")
}

#[test]
fn a_log_that_is_written_again_less_a_line_has_no_new_ones() {
    for (kind, line) in [("dated", dated as Line), ("dateless", dateless), ("alike", alike)] {
        for count in [3, 500, LARGE] {
            for removed in [0, count / 2, count - 1] {
                for (way, chunks) in [(Way::InPlace, 1), (Way::InPlace, 7), (Way::Replaced, 3)] {
                    let mut lines = lines(line, count);
                    let mut log = Log::with(&lines);
                    lines.remove(removed);
                    let case = format!("{count} {kind} less {removed}, {way:?} in {chunks}");
                    assert_eq!(log.rewrite(way, &lines, chunks), 0, "{case}");
                    assert_eq!(log.append(new_line()), new_line(), "{case}");
                    assert_eq!(log.wait(5000), "", "{case}");
                    log.assert_counts_once(&line(removed));
                }
            }
        }
    }
}

#[test]
fn lines_that_were_read_are_not_read_again_in_one_rewrite_after_another() {
    for count in [5, LARGE] {
        let (mut log, mut lines) = (Log::with(&[]), lines(dateless, count));
        assert_eq!(log.append(lines.concat()) + &log.wait(250), lines.concat());
        for round in 0..3 {
            lines.remove(lines.len() - 1 - round);
            assert_eq!(log.rewrite(Way::InPlace, &lines, 2), 0);
            lines.push(dateless(LARGE + round));
            assert_eq!(log.append(dateless(LARGE + round)), dateless(LARGE + round));
        }
    }
}

#[test]
fn edited_lines_are_not_new() {
    for count in [3, LARGE] {
        let edits = [(dateless as Line, "root", "admin"), (dated, " 10.0.", " 10.9.")];
        for (line, from, to) in edits {
            let old = lines(line, count);
            let edited: Vec<_> = old.iter().map(|line| line.replace(from, to)).collect();
            let mut log = Log::with(&old);
            assert_eq!(log.rewrite(Way::InPlace, &edited, 4), 0, "{count} with {to}");
            log.assert_counts_once(&new_line());
        }
    }
}

#[test]
fn a_part_of_a_large_log_is_not_new() {
    let (start, end) = (0..LARGE / 4, LARGE / 4..LARGE);
    for (line, part, chunks) in [
        (dated as Line, start.clone(), 3),
        (dated, end.clone(), 9),
        (dateless, start, 3),
        (dateless, end, 1),
    ] {
        let old = lines(line, LARGE);
        assert_eq!(Log::with(&old).rewrite(Way::InPlace, &old[part], chunks), 0);
    }
}

#[test]
fn a_log_that_comes_back_long_after_is_not_new() {
    let old = lines(dateless, 3);
    let mut log = Log::with(&old);
    log.empty(Way::InPlace);
    assert_eq!(log.wait(600_000) + &log.append(old[1..].concat()), "");
}

#[test]
fn a_line_that_is_written_with_the_copy_is_new() {
    for kept in [0..2, 1..3] {
        let old = lines(dateless, 3);
        let mut log = Log::with(&old);
        log.empty(Way::InPlace);
        assert_eq!(log.append(old[kept].concat() + &dateless(9)), dateless(9));
    }
}

#[test]
fn every_line_after_a_rotation_is_new() {
    for way in [Way::InPlace, Way::Replaced] {
        for count in [3, LARGE] {
            let mut log = Log::with(&lines(dateless, count));
            log.empty(way);
            assert_eq!(log.append(dateless(LARGE)), dateless(LARGE));
            log.assert_counts_once(&lines(dateless, 3).concat());

            log.empty(way);
            assert_eq!(log.wait(3000), "");
            log.assert_counts_once(&dateless(0).repeat(5));

            // Its writer's clock is a week behind.
            let mut log = Log::with(&lines(dated, count));
            log.empty(way);
            log.assert_counts_once(&dated(count));
            log.assert_counts_once(&dated(0));
        }
    }
}
