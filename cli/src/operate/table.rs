//! Text in columns, for a terminal.

/// Each row as a line, with its cells padded to line up. Columns that are empty throughout take no room.
pub fn lines(rows: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    let rows: Vec<Vec<_>> = rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
    let width = |column: usize| rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).filter(|&(_, &width)| width > 0);
        let padded = cells.map(|(cell, &width)| cell.clone() + &" ".repeat(width - cell.chars().count()));
        padded.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

pub fn with_heading(heading: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    lines([heading.iter().map(|&title| title.to_owned()).collect()].into_iter().chain(rows))
}

/// Names and causes come from users and checkpoints, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|letter| if letter.is_control() { letter.escape_default().to_string() } else { letter.into() })
        .collect()
}
