//! The syntax of a filter's file.

use crate::Error;

/// Its section and key are in lower case.
pub struct Entry {
    pub section: String,
    pub key: String,
    pub value: String,
}

/// A line that is indented further than its key goes on with the value.
pub fn parse(text: &str) -> Result<Vec<Entry>, Error> {
    let mut entries: Vec<Entry> = Vec::new();
    let (mut section, mut key_indent) = (None, None);
    let text = text.replace("\r\n", "\n");
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        let refuse = |cause| Error(format!("line {}: {cause}", index + 1));
        let indent = line.len() - line.trim_start().len();
        let comment = [" ;", "\t;"].into_iter().filter_map(|sign| line.find(sign)).min();
        let line = line[..comment.unwrap_or(line.len())].trim();
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        if let Some(entry) = entries.last_mut().filter(|_| key_indent.is_some_and(|it| indent > it))
        {
            entry.value.push('\n');
            entry.value.push_str(line);
        } else if let Some((name, _)) = line.strip_prefix('[').and_then(|it| it.rsplit_once(']')) {
            (section, key_indent) = (Some(name.trim().to_lowercase()), None);
        } else {
            let (key, value) =
                line.split_once(['=', ':']).ok_or_else(|| refuse("expected KEY = VALUE"))?;
            let section = section.clone().ok_or_else(|| refuse("expected [Definition] first"))?;
            entries.push(Entry {
                section,
                key: key.trim().to_lowercase(),
                value: value.trim().into(),
            });
            key_indent = Some(indent);
        }
    }
    Ok(entries)
}
