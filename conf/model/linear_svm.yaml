defaults: [lda, _self_]

name: linear_svm
c: 1  # Inverse regularization strength
