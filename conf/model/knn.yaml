defaults: [lda, _self_]

name: knn
k: 15
