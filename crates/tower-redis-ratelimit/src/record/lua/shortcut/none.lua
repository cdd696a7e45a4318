-- This algorithm has no shortcut.
local shortcut = nil

