"""PaperRobot's writer (Wang et al., 2019), which drafts an abstract from a title and related terms.

It is a whole task on Keel's public interface. docs/paper-writer.md describes it.
"""
